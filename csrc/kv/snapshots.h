#pragma once

#include <memory>
#include <vector>

#include "kv/page_table.h"

namespace llamacore {

// The state of a sequence's recurrent layers, now and at a few earlier lengths. A pass reads one state and
// writes another, so an abandoned pass harms nothing, and copies may share them.
class Snapshots {
 public:
  explicit Snapshots(PageShape shape) : shape_(std::move(shape)) {}

  // The most that are held at once.
  static constexpr int kMost = 4;

  size_t bytes() const { return shape_.bytes(); }
  // Null at the start of a text.
  const Page* current() const { return kept_.empty() ? nullptr : kept_.back().state.get(); }
  const Page* next() const { return next_.get(); }

  size_t missing_bytes() const { return next_.use_count() == 1 ? 0 : bytes(); }
  void take(const std::shared_ptr<Budget>& budget);
  // The next state becomes the current one, after `count` more tokens.
  void commit(int length, int count);
  // The latest length with a state, up to `length`.
  int reach(int length) const;
  void truncate(int length);
  void drop_next() { next_ = nullptr; }
  void drop_earlier();

 private:
  struct Snapshot {
    int length;
    std::shared_ptr<Page> state;
  };

  PageShape shape_;
  std::vector<Snapshot> kept_;
  std::shared_ptr<Page> next_;
};

}  // namespace llamacore
