#include "kv/snapshots.h"

#include <algorithm>

namespace llamacore {

size_t Snapshots::missing_bytes(int wanted) const {
  return bytes() * std::max<ptrdiff_t>(0, wanted - std::ssize(spare_));
}

void Snapshots::take(const std::shared_ptr<Budget>& budget, int wanted) {
  if (bytes() == 0) return;
  kept_.reserve(kMost);
  const int missing = wanted - static_cast<int>(spare_.size());
  if (shape_.pool && missing > 0) shape_.pool->reserve(missing);
  while (std::ssize(spare_) < wanted) spare_.push_back(std::make_shared<Page>(budget, shape_));
  wanted_ = wanted;
}

// A state that nobody shares can be overwritten, which saves the page faults of a new one.
void Snapshots::recycle(std::shared_ptr<Page> state) {
  if (state.use_count() == 1 && spare_.size() < spare_.capacity()) spare_.push_back(std::move(state));
}

// Earlier states stay a page apart, so that a caller can take back that many tokens at little cost. The one
// before a chunk of a prompt stays in any case.
void Snapshots::commit(int length, int back, bool decoded) {
  if (bytes() == 0) return;
  kept_.push_back({length, std::move(spare_[back])});
  spare_.erase(spare_.begin() + back);
  wanted_ = 0;
  if (kept_.size() < kMost) return;
  const auto crowded = [&](int i) { return kept_[i].length - kept_[i - 1].length < kPageTokens; };
  int dropped = decoded && crowded(2) ? 2 : 0;
  if (crowded(1)) dropped = 1;
  recycle(std::move(kept_[dropped].state));
  kept_.erase(kept_.begin() + dropped);
}

int Snapshots::reach(int length) const {
  int reached = bytes() == 0 ? length : 0;
  for (const Snapshot& snapshot : kept_) {
    if (snapshot.length <= length) reached = snapshot.length;
  }
  return reached;
}

void Snapshots::truncate(int length) {
  for (; !kept_.empty() && kept_.back().length > length; kept_.pop_back()) {
    if (spare_.empty()) recycle(std::move(kept_.back().state));
  }
  if (length == 0) drop_spare(0);
}

void Snapshots::drop_spare(size_t left) {
  spare_.resize(std::min(left, spare_.size()));
  wanted_ = 0;
}

void Snapshots::drop_earlier() {
  if (!kept_.empty()) kept_.erase(kept_.begin(), kept_.end() - 1);
}

}  // namespace llamacore
