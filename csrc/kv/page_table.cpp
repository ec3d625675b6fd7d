#include "kv/page_table.h"

#include <algorithm>

#include "base/bits.h"
#include "base/error.h"

namespace llamacore {

void Budget::check(size_t bytes) const {
  if (used + bytes <= limit) return;
  fail<OutOfMemoryError>("the cache of keys and values needs ", used + bytes, " bytes, and its budget is ",
                         limit.load(),
                         ". Raise cache_bytes, lower the context size, or drop unused contexts");
}

size_t layer_page_bytes(const Attention& attention, CacheTypes types) {
  const auto bytes = [](int size, CacheType type) {
    const size_t block = kCacheBlock * static_cast<size_t>(type) / 8 + (type == CacheType::kF16 ? 0 : 2);
    return ceil_div(size, kCacheBlock) * block;
  };
  return (bytes(attention.key_size, types.keys) + bytes(attention.value_size, types.values)) *
         attention.kv_heads * kPageTokens;
}

Page::Page(std::shared_ptr<Budget> budget, PageShape shape)
    : budget_(std::move(budget)),
      shape_(std::move(shape)),
      memory_(shape_.host_bytes != 0 ? allocate(shape_.host_bytes) : Memory()),
      slot_(shape_.pool ? shape_.pool->take() : -1) {
  budget_->used += shape_.bytes(), budget_->used_on_host += shape_.host_bytes;
}

Page::~Page() {
  budget_->used -= shape_.bytes(), budget_->used_on_host -= shape_.host_bytes;
  if (shape_.pool) shape_.pool->give_back(slot_);
}

void Page::copy_from(const Page& other) {
  std::copy_n(other.data(), shape_.host_bytes, data());
  if (shape_.pool) shape_.pool->copy(slot_, other.slot_);
}

int PageTable::kept_pages() const { return ceil_div(window_.keep, kPageTokens); }

Gap PageTable::gap() const {
  return first_live_ > kept_pages() ? Gap{kept_pages() * kPageTokens, first_live_ * kPageTokens} : Gap{};
}

void PageTable::resize(int pages) {
  pages_.reserve(std::bit_ceil<size_t>(pages));  // so that the two lists grow together or not at all
  owners_.resize(pages);
  pages_.resize(pages);
}

void PageTable::set_page(int index, std::shared_ptr<Page> page) {
  pages_[index] = page ? page->data() : nullptr;
  owners_[index] = std::move(page);
}

void PageTable::forget(int length) {
  // One spare page lets a caller take back its last tokens without recomputing.
  const int first_needed = window_.start(length) / kPageTokens - 1;
  for (int i = std::max(first_live_, kept_pages()); i < first_needed; ++i) set_page(i, nullptr);
  first_live_ = std::max(first_live_, first_needed);
}

int PageTable::missing_pages(int first, int end) const {
  int missing = 0;
  for (int i = first / kPageTokens; i < ceil_div(end, kPageTokens); ++i) missing += writable(i) ? 0 : 1;
  return missing;
}

void PageTable::take(const std::shared_ptr<Budget>& budget, int first, int end) {
  const int pages = ceil_div(end, kPageTokens);
  if (pages > std::ssize(pages_)) resize(pages);
  if (shape_.pool) shape_.pool->reserve(missing_pages(first, end));
  for (int i = first / kPageTokens; i < pages; ++i) {
    if (writable(i)) continue;
    auto page = std::make_shared<Page>(budget, shape_);
    if (i * kPageTokens < first) page->copy_from(*owners_[i]);
    set_page(i, std::move(page));
  }
}

int PageTable::reach(int length) const {
  return window_.start(length) < gap().end ? std::min(length, gap().first) : length;
}

void PageTable::truncate(int length) {
  if (window_.start(length) / kPageTokens < first_live_) first_live_ = 0;
  resize(ceil_div(length, kPageTokens));
}

void PageTable::set_window(Window window) {
  if (gap().end == 0) first_live_ = 0;
  window_ = window;
}

}  // namespace llamacore
