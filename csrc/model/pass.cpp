#include "model/pass.h"

#include <utility>

namespace llamacore {

// A pass of more tokens may take a slow GPU seconds, so the host stays near it and can still be interrupted.
constexpr size_t kBriefTokens = 64;

void Pass::run(const std::function<void()>& poll, int first, int end) {
  for (const auto& each : spec_.blocks) {
    if (each->owns_kv_cache() || each->recurrent()) last_writer_ = each->index;
  }
  const int head = spec_.blocks.back()->index;
  // Hidden states are wanted of every token, so then none is dropped before the head.
  if (batch.final_states.count > 0 || !batch.taps.empty()) last_writer_ = head;
  index_ = first;
  for (int layer = -1; index_ < end && index_ <= head; ++index_) {
    move_to(*backends_[index_]);
    if (std::exchange(layer, block().layer) != block().layer && slots.size() > kBriefTokens) op->pace();
    poll();
    deliver_hidden_states(index_ == head);
    if (Rows none; index_ == head && !drop_finished_tokens(none)) return op->wait();
    block().forward(*this);
    if (slots.empty()) return op->wait();
    if (block().parallel) parallel_input_ = {};
    norm(x, block().sum_norm);
    apply(x, block().scale);
    if (!batch.image_rows.empty()) add_images();
  }
}

// An image's rows replace the embeddings, after any scaling of those. Its further planes follow the first
// layers.
void Pass::add_images() {
  const int plane = block().layer + 1;
  if (plane > spec_.deepstack_layers) return;
  if (plane == 0 ? index_ != 0 : spec_.blocks[index_ + 1]->layer == block().layer) return;
  for (const Batch::ImageRows& image : batch.image_rows) {
    const Rows own = x.part(image.first, image.first + image.count);
    const Rows to =
        plane == 0 ? own : rows(Scratch::kY, x.width).part(image.first, image.first + image.count);
    op->upload(to, image.data + plane * image.plane_size);
    if (plane != 0) op->add(own, to);
  }
}

// Those that enter the block at hand.
void Pass::deliver_hidden_states(bool at_head) const {
  for (const Batch::Tap& tap : batch.taps) {
    if (tap.block == index_) op->download(tap.out, (at_head ? normed_input() : x).part(tap.first, tap.end));
  }
  if (at_head && batch.final_states.count > 0)
    op->download(batch.final_states.data, spec_.streams > 1 ? layer_inputs : normed_input());
}

// Carries all that one block hands to another to the next back end.
void Pass::move_to(Ops& next) {
  using enum Scratch;
  if (&next == op) return;
  Ops* last = std::exchange(op, &next);
  next.begin();
  for (const auto& [each, scratch] : {std::pair(&x, kX), {&layer_inputs, kInputs}, {&parallel_input_, kH}}) {
    if (each->width == 0 || last == nullptr) continue;
    const Rows from = std::exchange(*each, rows(scratch, each->width));
    next.on_host() ? last->download(each->data, from) : next.upload(*each, from.data);
  }
}

void Pass::norm(Rows rows, const Norm& norm) const {
  if (norm) op->norm(rows, norm, rows);
}

void Pass::apply(Rows rows, const std::optional<Activation>& activation) const {
  if (activation) op->apply(rows, *activation);
}

// Calls visit(first row, end, lora) for each run of tokens with the same adapter.
template <class Visitor>
void Pass::for_adapters(const Visitor& visit) const {
  for (int first = 0, end = 0; batch.adapted && first < std::ssize(slots); first = end) {
    const Lora& lora = slots[first].sequence->lora();
    while (end < std::ssize(slots) && slots[end].sequence->lora() == lora) ++end;
    if (lora.adapter) visit(first, end, lora);
  }
}

void Pass::add_low_rank(Rows out, const LowRank& change, float scale, Rows inner) const {
  op->apply(inner, {Activation::kScale, scale * change.scale});
  op->linear({{out, change.b, true}}, inner);
}

void Pass::gather(Rows out, const Matrix& table, std::span<const int32_t> ids) const {
  op->gather(out, table, ids);
  for_adapters([&](int first, int end, const Lora& lora) {
    const auto found = lora.adapter->lookups.find(&table);
    if (found == lora.adapter->lookups.end()) return;
    const Rows inner = rows(Scratch::kRank, found->second.rank()).part(0, end - first);
    op->gather(inner, *found->second.a.weight, ids.subspan(first, inner.count));
    add_low_rank(out.part(first, end), found->second, lora.scale, inner);
  });
}

void Pass::linear(std::initializer_list<Matmul> matmuls, Input in) const {
  op->linear(matmuls, in);
  for_adapters([&](int first, int end, const Lora& lora) {
    for (const Matmul& matmul : matmuls) {
      const auto found = lora.adapter->matmuls.find(matmul.linear.weight);
      if (found == lora.adapter->matmuls.end()) continue;
      const Rows inner = rows(Scratch::kRank, found->second.rank()).part(0, end - first);
      Input own = in;
      own.rows = in.rows.part(first, end);
      op->linear({{inner, found->second.a}}, own);
      add_low_rank(matmul.out.part(first, end), found->second, lora.scale, inner);
    }
  });
}

// An adapter acts before the activation, so it cannot use the fused operation. Both give the same bits.
Rows Pass::glu(const FeedForward& ffn, Activation activation, Input in) const {
  const Rows f = rows(Scratch::kF, ffn.gate.rows());
  if (!batch.adapted) {
    op->glu(f, ffn, activation, in);
  } else if (ffn.up) {
    const Rows gate = rows(Scratch::kUp, f.width);
    linear({{gate, ffn.gate}, {f, ffn.up}}, in);
    op->modulate(f, activation, gate);
  } else {
    linear({{f, ffn.gate}}, in);
    op->apply(f, activation);
  }
  return f;
}

Rows Pass::normed(const Norm& norm) const {
  if (!norm) return x;
  const Rows h = rows(Scratch::kH, x.width);
  op->norm(h, norm, x);
  return h;
}

// An observer needs the normed rows too.
Input Pass::input(const Norm& other) const {
  if (block().parallel && !other) return parallel_input_;
  const Norm& through = other ? other : block().pre_norm;
  return batch.observed ? normed(through) : Input(through, x);
}

void Pass::keep_parallel_input() {
  const Block& next = *spec_.blocks[index_ + 1];
  if (next.parallel) parallel_input_ = normed(next.pre_norm);
}

void Pass::add_to_stream(Rows result) {
  keep_parallel_input();
  if (block().replaces) return op->copy(x, result, 0);
  block().post_norm ? op->add_normed(x, block().post_norm, result) : op->add(x, result);
}

void Pass::add_to_stream(const Linear& projection, Rows in) {
  if (block().post_norm) {
    const Rows y = rows(Scratch::kY, x.width);
    linear({{y, projection}}, in);
    return add_to_stream(y);
  }
  keep_parallel_input();
  linear({{x, projection, !block().replaces}}, in);
}

bool Pass::drop_finished_tokens(Rows& pending) {
  if (index_ != last_writer_) return true;
  for (Rows* each : {&x, &pending, &layer_inputs}) {
    if (each->width != 0) op->keep_rows(*each, batch.output_rows);
  }
  slots = batch.output_slots;
  return !slots.empty();
}

}  // namespace llamacore
