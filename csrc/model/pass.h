// One forward pass: the loop over the blocks, and the steps that they have in common.
#pragma once

#include "model/adapter.h"
#include "model/batch.h"

namespace llamacore {

class Pass {
 public:
  // `backends` has the one of each block.
  Pass(const Spec& spec, const Batch& tokens, std::span<Ops* const> backends, Ops& cpu)
      : batch(tokens), host(cpu), slots(tokens.slots), spec_(spec), backends_(backends) {}

  // Fills the KV cache and the batch's results. `poll` is called before each block, and may throw.
  // A pass that starts after the first block needs the `x` and `layer_inputs` that the earlier ones left.
  void run(const std::function<void()>& poll, int first = 0, int end = INT_MAX);

  // A scratch buffer with a row for each token.
  Rows rows(Scratch which, int width) const { return op->rows(which, static_cast<int>(slots.size()), width); }
  // These two work in place, and do nothing if the model lacks the norm or the function.
  void norm(Rows rows, const Norm& norm) const;
  void apply(Rows rows, const std::optional<Activation>& activation) const;
  // These three also apply each sequence's LoRA adapter.
  void gather(Rows out, const Matrix& table, std::span<const int32_t> ids) const;
  void linear(std::initializer_list<Matmul> matmuls, Input in) const;
  Rows glu(const FeedForward& ffn, Activation activation, Input in) const;

  // The stream through a norm. Each call overwrites the result of the last.
  Rows normed(const Norm& norm) const;
  // The block's input. `input` serves one matmul alone, into which a GPU fuses the norm.
  // That is the block's `pre_norm`, unless another is given.
  Rows normed_input() const { return block().parallel ? parallel_input_ : normed(block().pre_norm); }
  Input input(const Norm& other = {}) const;
  // Adds the block's result to the stream, or its projection, in which case the matmul does the adding.
  void add_to_stream(Rows result);
  void add_to_stream(const Linear& projection, Rows in);
  // A block calls this once it has written its cache or state. After the last such block, only the tokens
  // that want outputs matter, so the stream and `pending` lose all other rows. Returns whether any are left.
  bool drop_finished_tokens(Rows& pending);
  bool drops_tokens() const { return index_ == last_writer_ && batch.output_slots.size() != slots.size(); }

  const Batch& batch;
  Ops& host;
  Ops* op = nullptr;  // the back end of the block at hand
  std::span<const Slot> slots;
  Rows x;             // the residual stream
  Rows layer_inputs;  // Gemma 4's second embedding, or all residual streams of a model that has several

 private:
  const Block& block() const { return *spec_.blocks[index_]; }
  void deliver_hidden_states(bool at_head) const;
  void add_images();
  void move_to(Ops& next);
  void keep_parallel_input();
  template <class Visitor>
  void for_adapters(const Visitor& visit) const;
  void add_low_rank(Rows out, const LowRank& change, float scale, Rows inner) const;

  const Spec& spec_;
  std::span<Ops* const> backends_;
  int index_ = 0, last_writer_ = 0;
  Rows parallel_input_;
};

}  // namespace llamacore
