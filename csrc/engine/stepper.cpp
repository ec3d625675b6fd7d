#include "engine/stepper.h"

#include "base/error.h"
#include "load/load.h"
#include "model/pass.h"

namespace llamacore {
namespace {

// A text is computed whole and never continued. So the blocks take the same place in turn, except for those
// whose KV cache a later block reads.
CacheLayout overlapping_layout(const Spec& spec) {
  CacheLayout layout;
  layout.offsets.resize(spec.blocks.size());
  layout.sliding_window = spec.sliding_window;
  std::set<int> shared;
  const auto pages_of = [&](const Block& block) -> size_t& {
    return (block.slides() ? layout.sliding_pages : layout.pages).host_bytes;
  };
  for (const auto& block : spec.blocks) {
    layout.state.host_bytes = std::max(layout.state.host_bytes, block->state_bytes());
    if (block->owns_kv_cache()) {
      pages_of(*block) = std::max(pages_of(*block), layer_page_bytes(*block->kv_cache(), layout.types));
    } else if (block->kv_cache() != nullptr) {
      shared.insert(block->kv_cache()->owner);
    }
  }
  for (const int owner : shared) {
    const Block& block = *spec.blocks[owner];
    layout.offsets[owner] = pages_of(block);
    pages_of(block) += layer_page_bytes(*block.kv_cache(), layout.types);
  }
  return layout;
}

// Whether it needs more of the block before it than the stream: its input, or an indexer's selection.
bool follows_closely(const Block& block) {
  return block.parallel || (block.kv_cache() != nullptr && block.kv_cache()->sparse);
}

}  // namespace

Stepper::Stepper(const Gguf& file, std::unique_ptr<Host> host)
    : spec_(read_model(file)), host_(std::move(host)), layout_(overlapping_layout(*spec_)) {
  for (const Matrix& matrix : spec_->matrices) {
    if (matrix.file) files_.insert(matrix.file);
  }
}

std::set<std::string> Stepper::tensors() const {
  std::set<std::string> names;
  for (const Matrix& matrix : spec_->matrices) {
    if (!matrix.stays_mapped) names.insert(tensor_of(matrix.name));
  }
  return names;
}

size_t Stepper::bytes_for(int tokens) const {
  return sizeof(float) * tokens * spec_->width + layout_.state.bytes() +
         ceil_div(tokens, kPageTokens) * (layout_.pages.bytes() + layout_.sliding_pages.bytes());
}

std::unique_ptr<Stepper::Text> Stepper::start(std::span<const int32_t> tokens) const {
  const auto known = [&](int32_t token) { return token >= 0 && token < spec_->vocab_size; };
  if (tokens.empty() || std::ssize(tokens) > spec_->max_positions || !std::ranges::all_of(tokens, known))
    fail<std::invalid_argument>("the text does not fit the model's vocabulary or positions");
  const auto count = static_cast<int>(tokens.size());
  auto sequence = std::make_unique<Sequence>(std::make_shared<Budget>(), layout_, Window{count, 0});
  sequence->reserve(count);
  auto text = std::make_unique<Text>(Text{this, std::move(sequence), Batch(*spec_, count), {}});
  text->batch.add(*text->sequence, tokens, count);
  text->batch.observed = true;
  return text;
}

int Stepper::next_stop(int block) const {
  ++block;
  while (follows_closely(*spec_->blocks[block])) ++block;
  return block;
}

// Returns the text's state before block `end`.
Stepper::Text::State Stepper::run(Text& text, int end, Ops& ops, const std::function<void()>& poll) {
  if (text.owner != this) fail<std::invalid_argument>("the text belongs to another model");
  for (const auto& file : files_) file->guard_mapping();
  const std::vector<Ops*> backends(spec_->blocks.size(), &ops);
  Pass pass(*spec_, text.batch, backends, ops);
  const auto load = [&](Scratch which, const std::vector<float>& from) {
    if (from.empty()) return Rows();
    const auto count = static_cast<int>(text.batch.slots.size());
    const Rows rows = host_->rows(which, count, static_cast<int>(from.size() / count));
    std::ranges::copy(from, rows.data);
    return rows;
  };
  pass.x = load(Scratch::kX, text.state.x),
  pass.layer_inputs = load(Scratch::kInputs, text.state.layer_inputs);
  const auto before_block = [&] {
    for (const auto& file : files_) file->release();  // or the whole model would become resident
    poll();
  };
  pass.run(before_block, text.state.block, end);
  const auto saved = [](Rows rows) { return std::vector(rows.data, rows.data + rows.size()); };
  return {end, saved(pass.x), saved(pass.layer_inputs), {}};
}

Trap::Inputs Stepper::advance(Text& text, const std::set<std::string>& wanted,
                              const std::function<void()>& poll) {
  Trap trap{wanted, text.state.kept, {}};
  Observations seen{true, {}, {}, &trap};
  const std::unique_ptr<Ops> ops = observe(*host_, seen);
  const int head = spec_->blocks.back()->index;
  // The trap springs before anything is written there.
  text.batch.results[kLogits] = {nullptr, static_cast<int>(text.batch.slots.size()), spec_->vocab_size};
  try {
    while (text.state.block < head) text.state = run(text, next_stop(text.state.block), *ops, poll);
    const std::vector<Stack> last = spec_->blocks[head]->matrices();
    if (spec_->output_widths[kLogits] != 0 && wanted.contains(last[0][0]->name))
      run(text, head + 1, *ops, poll);
  } catch (const Trap::Sprung&) {  // NOLINT(bugprone-empty-catch): the trap holds the result
  }
  for (const auto& file : files_) file->check_unchanged();
  const Block& block = *spec_->blocks[text.state.block];
  if (block.index == head || next_stop(block.index) != block.index + 1 || block.sum_norm || block.scale ||
      block.routed_experts() != nullptr) {
    for (auto& each : trap.inputs) each.second.added_bias.reset();
  }
  return std::move(trap.inputs);
}

// A block's matrices are copied once for all texts.
void Stepper::run_to(std::span<Text* const> texts, int block, const std::function<void()>& poll) {
  for (int at = 0; at < std::min(block, spec_->blocks.back()->index); at = next_stop(at)) {
    if (std::ranges::none_of(texts, [&](const Text* text) { return text->state.block == at; })) continue;
    std::set<const Matrix*> used;
    for (int i = at; i < next_stop(at); ++i) {
      for (const Stack& stack : spec_->blocks[i]->matrices()) used.insert(stack.begin(), stack.end());
    }
    Replacement copies;
    std::vector<Matrix*> parts;
    for (Matrix& matrix : spec_->matrices) {
      if (used.contains(&matrix) && matrix.file && !matrix.is_table && !matrix.stays_mapped)
        parts.push_back(copies.take(matrix));
    }
    if (!parts.empty()) copies.packed = host_->pack(parts, [](size_t /*bytes*/) {});
    for (Text* text : texts) {
      if (text->state.block == at) text->state = run(*text, next_stop(at), *host_, poll);
    }
  }
  for (const auto& file : files_) file->check_unchanged();
}

std::vector<float> Stepper::next_stream(Text& text, const std::function<void()>& poll) {
  if (text.state.block == spec_->blocks.back()->index) return text.state.x;
  Text::State next = run(text, next_stop(text.state.block), *host_, poll);
  for (const auto& file : files_) file->check_unchanged();
  return std::move(next.x);
}

void Stepper::finish(float* logits, Text& text, const std::function<void()>& poll) {
  if (spec_->output_widths[kLogits] == 0) fail<std::invalid_argument>("the model has no logits");
  text.batch.results[kLogits] = {logits, static_cast<int>(text.batch.slots.size()), spec_->vocab_size};
  run(text, INT_MAX, *host_, poll);
  for (const auto& file : files_) file->check_unchanged();
}

void Stepper::replace(const std::string& tensor, const Format& format, std::span<const uint8_t> bytes) {
  restore(tensor);
  Replacement& replacement = replacements_[tensor];
  try {
    std::vector<Matrix*> parts;
    for (Matrix& matrix : spec_->matrices) {
      if (tensor_of(matrix.name) != tensor) continue;
      const size_t row_bytes = format.bytes(matrix.cols), start = matrix.first_row * row_bytes;
      if (matrix.cols % format.block_values != 0 || start + matrix.rows * row_bytes > bytes.size())
        fail<std::invalid_argument>("the bytes are not those of ", tensor, " in ", format.name);
      parts.push_back(replacement.take(matrix));
      matrix.format = &format, matrix.source = &bytes[start], matrix.file = nullptr;
    }
    if (parts.empty()) fail<std::invalid_argument>("the model has no matrix ", tensor);
    replacement.packed = host_->pack(parts, [](size_t /*bytes*/) {});
  } catch (...) {
    restore(tensor);
    throw;
  }
}

}  // namespace llamacore
