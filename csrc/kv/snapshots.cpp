#include "kv/snapshots.h"

namespace llamacore {

void Snapshots::take(const std::shared_ptr<Budget>& budget) {
  if (missing_bytes() == 0) return;
  kept_.reserve(kMost);
  if (shape_.pool) shape_.pool->reserve(1);
  next_ = std::make_shared<Page>(budget, shape_);
}

// Earlier states stay a page apart, so that a caller can take back that many tokens at little cost. The one
// before several tokens stays in any case, since they may be a draft.
void Snapshots::commit(int length, int count) {
  if (bytes() == 0) return;
  kept_.push_back({length, std::move(next_)});
  if (kept_.size() < kMost) return;
  const auto crowded = [&](int i) { return kept_[i].length - kept_[i - 1].length < kPageTokens; };
  int spare = count == 1 && crowded(2) ? 2 : 0;
  if (crowded(1)) spare = 1;
  if (kept_[spare].state.use_count() == 1) next_ = std::move(kept_[spare].state);
  kept_.erase(kept_.begin() + spare);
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
    if (kept_.back().state.use_count() == 1) next_ = std::move(kept_.back().state);
  }
  if (length == 0) drop_next();
}

void Snapshots::drop_earlier() {
  if (!kept_.empty()) kept_.erase(kept_.begin(), kept_.end() - 1);
}

}  // namespace llamacore
