// All that the engine remembers of one text.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "kv/page_table.h"
#include "kv/snapshots.h"

namespace llamacore {

struct Adapter;
class DraftCache;

struct Lora {
  std::shared_ptr<const Adapter> adapter;
  float scale = 1;

  bool operator==(const Lora&) const = default;
};

struct CacheLayout {
  CacheTypes types{CacheType::kF16, CacheType::kF16};
  // Of each block: its offset in its table's pages or in the state, or its number in a device's pool.
  std::vector<size_t> offsets;
  PageShape pages, sliding_pages, state;
  int sliding_window = 0;
};

// Sequences may be used on different threads, also if they share pages.
class Sequence {
 public:
  Sequence(std::shared_ptr<Budget> budget, CacheLayout layout, Window window, Lora lora = {});

  const Budget* budget() const { return budget_.get(); }
  const CacheLayout& layout() const { return layout_; }
  const Lora& lora() const { return lora_; }
  Window window() const { return page_tables_[0].window(); }
  int length() const { return length_; }
  // The second, if there is one, serves the sliding layers.
  const std::vector<PageTable>& page_tables() const { return page_tables_; }
  const PageTable& page_table(const Attention& attention) const {
    return page_tables_[attention.slides ? 1 : 0];
  }
  const Snapshots& states() const { return states_; }
  // Those of the current state, which an empty sequence lacks.
  size_t state_bytes() const { return length_ > 0 ? states_.bytes() : 0; }
  // About what a sequence of this many tokens holds.
  size_t bytes_for(int tokens) const;

  Sequence fork() const;
  // Takes the pages for `count` more tokens, and gives back those that the windows have left behind.
  // The last `drafts` of the tokens may be rejected.
  void reserve(int count, int drafts = 0);
  // Counts reserved tokens whose keys, values and state have been written, but not the last `rejected`.
  void commit(int count, int rejected = 0);
  // Gives back the recurrent states that were taken for draft tokens.
  void drop_spare_states() { states_.drop_spare(1); }
  // The longest prefix, up to `length`, from which it could go on.
  int reach(int length) const;
  // Keeps that prefix, and returns its length.
  int truncate(int length);
  // Becomes the first `length` tokens of another sequence, or fewer: only those that saw all before them,
  // and would in this window too.
  void adopt(const Sequence& other, int length);
  // Takes the pages of a sequence with that length and ends of its page tables' gaps, for the caller to fill.
  void restore(int length, std::array<int, 2> gap_ends);

  // Null until a draft head first runs on it. A fork gets a copy.
  std::shared_ptr<DraftCache> draft_cache;

 private:
  std::shared_ptr<Budget> budget_;
  CacheLayout layout_;
  Lora lora_;
  int length_ = 0;
  std::vector<PageTable> page_tables_;
  Snapshots states_;
};

}  // namespace llamacore
