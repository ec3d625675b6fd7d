// Single operations on the host's arrays, run by any back end: for llamacore.kernels, tests and self-tests.
#pragma once

#include <numeric>

#include "base/float_mode.h"
#include "model/batch.h"

namespace llamacore {

// What picks the positions for sparse attention, with a query and a key for each token. Its cache is block
// 1's.
struct SparseInputs {
  Indexer indexer;
  Rows queries, keys;
};

class SingleOps {
  using Steps = std::vector<std::vector<int>>;

  // Calls body(out as the back end has it).
  template <class Body>
  void run(Rows out, bool has_input, const Body& body) const {
    const FloatMode mode;
    if (gpu_ == nullptr) return body(out);
    op_.begin();
    const Rows results =
        has_input ? sent(Scratch::kResults, out) : op_.rows(Scratch::kResults, out.count, out.width);
    body(results);
    op_.download(out.data, results);
  }

  Rows sent(Scratch scratch, Rows rows) const { return gpu_ == nullptr ? rows : copied(scratch, rows); }

  Rows copied(Scratch scratch, Rows rows) const {
    const Rows copy = op_.rows(scratch, rows.count, rows.width);
    op_.upload(copy, rows.data);
    return copy;
  }

  // For layers that take so many bytes each.
  PageShape shape_of(const std::vector<size_t>& layers) const {
    const size_t bytes = std::reduce(layers.begin(), layers.end());
    return gpu_ == nullptr ? PageShape{bytes} : PageShape{0, bytes, gpu_->page_pool(layers)};
  }

  // Calls body(out, slots, own) for each step, where own(scratch, rows) copies the step's share of the rows.
  // A step has a number of tokens for each of some new sequences, which take the next rows in turn.
  template <class Body>
  void recur(Rows out, size_t state_bytes, const Steps& steps, const Body& body) const {
    const Spec spec;
    const CacheLayout layout{
        .offsets = {0}, .pages = {}, .sliding_pages = {}, .state = shape_of({state_bytes})};
    std::vector sequences(steps[0].size(), Sequence(std::make_shared<Budget>(), layout, {INT_MAX, 0}));
    const auto drafts = [&](int count) { return std::clamp(count - 1, 0, rejected_); };
    for (int first = 0; const std::vector<int>& counts : steps) {
      Batch batch(spec, 0);
      for (size_t i = 0; i < counts.size(); ++i) {
        sequences[i].reserve(counts[i], drafts(counts[i]));
        batch.add(sequences[i], std::vector<int32_t>(counts[i]), 0);
      }
      const int end = first + static_cast<int>(batch.slots.size());
      const auto own = [&](Scratch scratch, Rows rows) { return copied(scratch, rows.part(first, end)); };
      run(out.part(first, end), false, [&](Rows to) { body(to, batch.slots, own); });
      for (size_t i = 0; i < counts.size(); ++i) {
        if (counts[i] != 0) sequences[i].commit(counts[i], drafts(counts[i]));
      }
      first = end;
    }
  }

  Backend& op_;
  Accelerator* gpu_;  // the same, or null
  int rejected_ = 0;

 public:
  explicit SingleOps(Backend& backend) : op_(backend), gpu_(dynamic_cast<Accelerator*>(&backend)) {}

  // In each step of a recurrent layer, a sequence's last tokens are then rejected drafts, up to so many.
  SingleOps rejecting(int drafts) const {
    SingleOps out = *this;
    out.rejected_ = drafts;
    return out;
  }

  // Puts matrices that have their source where the back end can use them.
  void load(const std::vector<Stack>& stacks) const {
    if (gpu_ != nullptr) gpu_->load(stacks);
  }
  void gather(Rows out, const Matrix& table, std::span<const int32_t> rows) const {
    run(out, false, [&](Rows to) { op_.gather(to, table, rows); });
  }
  void norm(Rows out, const Norm& norm, Rows in) const {
    run(out, false, [&](Rows to) { op_.norm(to, norm, sent(Scratch::kX, in)); });
  }
  // In place, as are the norms of heads.
  void norm(Rows rows, const Norm& norm) const {
    run(rows, true, [&](Rows to) { op_.norm(to, norm, to); });
  }
  void apply(Rows rows, Activation activation) const {
    run(rows, true, [&](Rows to) { op_.apply(to, activation); });
  }
  void modulate(Rows rows, Activation activation, Rows by) const {
    run(rows, true, [&](Rows to) { op_.modulate(to, activation, sent(Scratch::kX, by)); });
  }
  // out += linear(norm(in)), or = if not `add`
  void linear(Rows out, const Linear& linear, Input in, bool add) const {
    run(out, add, [&](Rows to) {
      in.rows = sent(Scratch::kX, in.rows);
      op_.linear({{to, linear, add}}, in);
    });
  }
  void linear_heads(Rows out, std::span<const Linear> heads, Rows in) const {
    run(out, false, [&](Rows to) { op_.linear_heads(to, heads, sent(Scratch::kX, in)); });
  }
  void glu(Rows out, const FeedForward& ffn, Activation activation, Rows in) const {
    run(out, false, [&](Rows to) { op_.glu(to, ffn, activation, sent(Scratch::kX, in)); });
  }
  // Adds to `out`.
  void experts(Rows out, const Experts& experts, Rows scores, Rows in,
               Activation activation = {Activation::kSilu, 0}) const {
    run(out, true, [&](Rows to) {
      const Rows hidden = op_.rows(Scratch::kF, in.count * experts.used, experts.each[0].gate.rows());
      op_.route(experts, sent(Scratch::kGate, scores));
      op_.expert_glu(hidden, experts, activation, sent(Scratch::kX, in));
      op_.expert_sum(to, experts, hidden, true);
    });
  }
  // Stores the keys and values in a new sequence, and attends from its last `q.count` positions.
  void attention(Rows out, const Attention& attention, const Rope& rope, Window window, CacheTypes types,
                 Rows q, Rows k, Rows v, const SparseInputs& sparse = {}) const {
    Spec spec;
    spec.ropes.push_back(rope);
    std::vector bytes{layer_page_bytes(attention, types)};
    if (attention.sparse) bytes.push_back(layer_page_bytes(sparse.indexer.cache, types));
    const std::vector<size_t> offsets{0, gpu_ == nullptr ? bytes[0] : 1};
    Sequence sequence(std::make_shared<Budget>(), {types, offsets, shape_of(bytes), {}, {}}, window);
    sequence.reserve(k.count);
    Batch batch(spec, k.count);
    run(out, false, [&](Rows to) {
      batch.add(sequence, std::vector<int32_t>(k.count), q.count);
      if (attention.sparse)
        op_.select(sparse.indexer, batch.slots, copied(Scratch::kQ, sparse.queries),
                   copied(Scratch::kK, sparse.keys));
      const int old = k.count - q.count;
      const Rows keys = sent(Scratch::kK, k), values = sent(Scratch::kV, v);
      op_.store(attention, std::span(batch.slots).first(old), keys.part(0, old), values.part(0, old));
      op_.wait();  // as between two passes
      op_.store_and_attend(to, attention, batch.output_slots, sent(Scratch::kQ, q), keys.part(old, k.count),
                           values.part(old, k.count));
    });
  }
  void convolve(Rows out, const Convolution& convolution, const Steps& steps, Rows in) const {
    recur(out, sizeof(float) * convolution.tail_floats(), steps,
          [&](Rows to, const auto& slots, const auto& own) {
            op_.convolve(to, convolution, slots, own(Scratch::kQ, in));
          });
  }
  void scan(Rows out, const StateSpace& net, const Steps& steps, ScanInputs in) const {
    recur(out, net.state_bytes(), steps, [&](Rows to, const auto& slots, const auto& own) {
      op_.scan(to, net, slots,
               {own(Scratch::kQ, in.mixed), own(Scratch::kGate, in.gate), own(Scratch::kK, in.step)});
    });
  }
  void delta_rule(Rows out, const DeltaRule& net, const Steps& steps, DeltaInputs in) const {
    recur(out, net.state_bytes(), steps, [&](Rows to, const auto& slots, const auto& own) {
      op_.delta_rule(to, net, slots,
                     {own(Scratch::kQ, in.qkv), own(Scratch::kGate, in.gate), own(Scratch::kK, in.beta),
                      own(Scratch::kV, in.alpha)});
    });
  }
};

}  // namespace llamacore
