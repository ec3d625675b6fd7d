#pragma once

#include <span>
#include <vector>

#include "model/backend.h"

namespace llamacore {

// The tokens of one forward pass, from one or more sequences.
class Batch {
 public:
  // `capacity` is the number of tokens that will be added.
  Batch(const Rope& rope, size_t capacity);

  // Adds tokens that follow the sequence's own. The last `outputs` of them want logits.
  void add(const Sequence& sequence, std::span<const int32_t> new_tokens, int outputs);

  std::vector<int32_t> tokens;
  std::vector<Slot> slots;
  std::vector<int32_t> output_rows;
  std::vector<Slot> output_slots;

 private:
  std::span<const float> add_turn(int position);

  const Rope& rope_;
  std::vector<float> turns_;
  size_t turns_used_ = 0;
};

}  // namespace llamacore
