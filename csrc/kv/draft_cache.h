// What a draft head remembers of a sequence.
#pragma once

#include "kv/sequence.h"

namespace llamacore {

// A draft head reads each token together with the model's final hidden state at the position before it. Those
// pairs wait here until the head next runs, and are then in its own KV cache.
//
// No result depends on any of this, so it may have gaps: where the model ran without the head, or memory was
// short, the head does not see those tokens, and takes zeros for the state that it lacks.
class DraftCache {
 public:
  DraftCache(Sequence empty, int width) : sequence(std::move(empty)), states_(width), width_(width) {}

  // The model's position after the last token that it was given.
  int end() const { return first_waiting_ + static_cast<int>(tokens_.size()); }
  std::span<const int32_t> waiting_tokens() const { return tokens_; }
  // A row before each waiting token, and one after the last.
  std::span<const float> waiting_states() const { return states_; }

  // The model has computed these tokens, from `position` on, and the state after each.
  void append(int position, std::span<const int32_t> tokens, const float* states);
  // The waiting tokens have gone into `sequence`, or are given up.
  void clear_waiting();
  void truncate(int length);

  Sequence sequence;

 private:
  void restart(int position);

  int first_waiting_ = 0;
  std::vector<int32_t> tokens_;
  std::vector<float> states_;
  size_t width_;
};

}  // namespace llamacore
