// The KV cache, in pages that are taken on demand, shared, and copied on write.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/platform.h"
#include "kv/page.h"
#include "model/operands.h"

namespace llamacore {

// What the pages of all of a model's sequences may take, and take now, in bytes.
struct Budget {
  // Throws OutOfMemoryError unless this much more fits.
  void check(size_t bytes) const;

  std::atomic<size_t> limit = SIZE_MAX, used = 0, used_on_host = 0;
};

// What one layer takes of a page.
size_t layer_page_bytes(const Attention& attention, CacheTypes types);

// A device's share of pages or of recurrent states, as numbered slots. Any thread may call these.
class PagePool {
 public:
  PagePool() = default;
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;
  virtual ~PagePool() = default;

  // Makes room for this many more at once. Throws OutOfMemoryError, as does `take`.
  virtual void reserve(int slots) = 0;
  virtual int take() = 0;
  virtual void give_back(int slot) = 0;
  virtual void copy(int to, int from) = 0;
  // Reads or writes the start of one layer's share of a slot.
  virtual void transfer(size_t layer, int slot, std::span<uint8_t> bytes, bool to_cache) = 0;
};

// A page has a part on the host for the layers that run there, and a slot for the others.
struct PageShape {
  size_t host_bytes = 0, device_bytes = 0;
  std::shared_ptr<PagePool> pool = nullptr;

  size_t bytes() const { return host_bytes + device_bytes; }
};

class Page {
 public:
  Page(std::shared_ptr<Budget> budget, PageShape shape);
  ~Page();
  Page(const Page&) = delete;
  Page& operator=(const Page&) = delete;

  uint8_t* data() const { return memory_.get(); }
  int slot() const { return slot_; }
  void copy_from(const Page& other);

 private:
  std::shared_ptr<Budget> budget_;
  PageShape shape_;
  Memory memory_;
  int slot_;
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

// The positions whose pages a shifted table has given back.
struct Gap {
  int first = 0, end = 0;
};

// One sequence's pages for the layers that have the same window. A copy shares them.
class PageTable {
 public:
  PageTable(Window window, PageShape shape) : window_(window), shape_(std::move(shape)) {}

  Window window() const { return window_; }
  const PageShape& shape() const { return shape_; }
  size_t page_bytes() const { return shape_.bytes(); }
  size_t token_bytes() const { return page_bytes() / kPageTokens; }
  Gap gap() const;
  // Indexed by position / kPageTokens. Null in the gap.
  uint8_t* const* pages() const { return pages_.data(); }
  int slot(int page) const { return owners_[page]->slot(); }

  // Gives back the pages that the window of position `length` has left behind.
  void forget(int length);
  // What `take` would add to the budget.
  size_t missing_bytes(int first, int end) const { return missing_pages(first, end) * page_bytes(); }
  // Makes the pages of these positions its own.
  void take(const std::shared_ptr<Budget>& budget, int first, int end);
  // The longest prefix, up to `length`, whose next token would find its window.
  int reach(int length) const;
  void truncate(int length);
  // Only for one that has not shifted under either window, or keeps its window.
  void set_window(Window window);
  // Starts an empty table as if it had forgotten the positions up to `gap_end`.
  void start_after(int gap_end) { first_live_ = gap_end / kPageTokens; }

 private:
  int kept_pages() const;
  int missing_pages(int first, int end) const;
  bool writable(int index) const { return index < std::ssize(owners_) && owners_[index].use_count() == 1; }
  void resize(int pages);
  void set_page(int index, std::shared_ptr<Page> page);

  Window window_;
  PageShape shape_;
  std::vector<uint8_t*> pages_;
  std::vector<std::shared_ptr<Page>> owners_;
  int first_live_ = 0;  // the pages from kept_pages() up to this one are gone
};

}  // namespace llamacore
