// The keys and values of sequences, in pages that are taken on demand.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/platform.h"
#include "model/page.h"

namespace llamacore {

// Counts the pages of all of a model's sequences against one budget.
struct Cache {
  Cache(size_t page, size_t budget) : page_bytes(page), budget_bytes(budget) {}

  size_t page_bytes;
  size_t budget_bytes;
  std::atomic<size_t> pages = 0;
};

// What a query attends to. Past `size` tokens, that is the first `keep` and the latest `size - keep`.
// It depends on the query's position alone, so chunking cannot change a result.
struct Window {
  int size = 0;
  int keep = 0;

  bool shifted(int position) const { return position >= size; }
  // The first position of the run that ends at the query.
  int start(int position) const { return shifted(position) ? position + 1 - (size - keep) : 0; }
};

class Sequence {
 public:
  Sequence(std::shared_ptr<Cache> cache, Window window);
  ~Sequence();
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  const Cache* cache() const { return cache_.get(); }
  Window window() const { return window_; }
  int length() const { return length_; }
  // Indexed by position / kPageTokens. Null where a page has left the window.
  uint8_t* const* pages() const { return pages_.data(); }

  // Takes the pages for `count` more tokens, and gives back those that the window has left behind.
  void reserve(int count);
  // Counts reserved tokens whose keys and values have been written.
  void commit(int count) { length_ += count; }
  // Keeps the first `length` tokens, or fewer if their window's pages are gone. Returns how many.
  int truncate(int length);

 private:
  int kept_pages() const;
  void release(int first, int end);

  std::shared_ptr<Cache> cache_;
  Window window_;
  int length_ = 0;
  std::vector<uint8_t*> pages_;
  std::vector<Memory> owners_;
  int first_live_ = 0;  // the pages from kept_pages() up to this one are gone
};

}  // namespace llamacore
