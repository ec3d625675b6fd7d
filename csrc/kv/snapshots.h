#pragma once

#include <memory>
#include <vector>

#include "kv/page_table.h"

namespace llamacore {

// The state of a sequence's recurrent layers, now and at a few earlier lengths. A pass reads one state and
// writes another, so an abandoned pass harms nothing, and copies may share them. A pass that verifies draft
// tokens writes a state after each of them, and that of the last accepted token is kept.
class Snapshots {
 public:
  explicit Snapshots(PageShape shape) : shape_(std::move(shape)) {}

  // The most that are held at once, apart from one for each draft token.
  static constexpr int kMost = 4;

  size_t bytes() const { return shape_.bytes(); }
  // Null at the start of a text.
  const Page* current() const { return kept_.empty() ? nullptr : kept_.back().state.get(); }
  // After how many of its last tokens the pass at hand must write the state.
  int wanted() const { return wanted_; }
  // Where the state goes after the token `back` places before the pass's last. Null if it is not wanted.
  const Page* next(int back = 0) const { return back < wanted_ ? spare_[back].get() : nullptr; }

  size_t missing_bytes(int wanted) const;
  void take(const std::shared_ptr<Budget>& budget, int wanted);
  // next(back) becomes the current state. `decoded` says that the pass only went on from the last token.
  void commit(int length, int back, bool decoded);
  // The latest length with a state, up to `length`.
  int reach(int length) const;
  void truncate(int length);
  // Gives back all but so many of the states that are only kept to be overwritten.
  void drop_spare(size_t left);
  void drop_earlier();

 private:
  struct Snapshot {
    int length;
    std::shared_ptr<Page> state;
  };

  void recycle(std::shared_ptr<Page> state);

  PageShape shape_;
  std::vector<Snapshot> kept_;
  std::vector<std::shared_ptr<Page>> spare_;
  int wanted_ = 0;
};

}  // namespace llamacore
