#include "kv/draft_cache.h"

namespace llamacore {

void DraftCache::restart(int position) {
  first_waiting_ = position;
  tokens_.clear();
  states_.assign(width_, 0);
}

void DraftCache::append(int position, std::span<const int32_t> tokens, const float* states) {
  if (position != end()) restart(position);
  tokens_.reserve(tokens_.size() + tokens.size());  // so that the two lists grow together or not at all
  states_.insert(states_.end(), states, states + tokens.size() * width_);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

void DraftCache::clear_waiting() {
  const auto last = std::span(states_).last(width_);
  states_ = std::vector(last.begin(), last.end());
  first_waiting_ = end();
  tokens_.clear();
}

void DraftCache::truncate(int length) {
  if (length < first_waiting_) {
    sequence.truncate(sequence.length() - (first_waiting_ - length));
    restart(length);
  } else if (length < end()) {
    tokens_.resize(length - first_waiting_);
    states_.resize((tokens_.size() + 1) * width_);
  }
}

}  // namespace llamacore
