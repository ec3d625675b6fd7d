#include "model/cache.h"

#include <algorithm>

#include "base/bits.h"
#include "base/error.h"

namespace llamacore {
namespace {

constexpr int kMaxLength = 1 << 30;

}  // namespace

Sequence::Sequence(std::shared_ptr<Cache> cache, Window window)
    : cache_(std::move(cache)), window_{std::min(window.size, kMaxLength), window.keep} {
  if (window_.keep < 0 || window_.keep >= window_.size) {
    fail<std::invalid_argument>("keep must be from 0 to ", int64_t{window_.size} - 1, ", not ", window.keep);
  }
}

Sequence::~Sequence() { release(0, static_cast<int>(pages_.size())); }

int Sequence::kept_pages() const { return ceil_div(window_.keep, kPageTokens); }

void Sequence::release(int first, int end) {
  for (int i = first; i < end; ++i) {
    if (pages_[i] != nullptr) --cache_->pages;
    pages_[i] = nullptr;
    owners_[i].reset();
  }
}

void Sequence::reserve(int count) {
  if (count > kMaxLength - length())
    fail<std::invalid_argument>("a sequence is limited to ", kMaxLength, " tokens");

  // One spare page lets a caller take back its last tokens without recomputing.
  const int first_needed = window_.start(length()) / kPageTokens - 1;
  release(std::max(first_live_, kept_pages()), first_needed);
  first_live_ = std::max(first_live_, first_needed);

  const auto needed = static_cast<size_t>(ceil_div(length() + count, kPageTokens));
  if (needed <= pages_.size()) return;
  const size_t total = cache_->pages + needed - pages_.size();
  if (total > cache_->budget_bytes / cache_->page_bytes) {
    fail<OutOfMemoryError>("the cache of keys and values needs ", total * cache_->page_bytes,
                           " bytes, and its budget is ", cache_->budget_bytes,
                           ". Raise cache_bytes, lower the context size, or drop unused contexts");
  }
  pages_.reserve(std::bit_ceil(needed));  // so that the two lists grow together or not at all
  while (pages_.size() < needed) {
    owners_.push_back(allocate(cache_->page_bytes));
    pages_.push_back(owners_.back().get());
    ++cache_->pages;
  }
}

int Sequence::truncate(int length) {
  length = std::clamp(length, 0, length_);
  if (first_live_ > kept_pages() && window_.start(length) / kPageTokens < first_live_) {
    length = std::min(length, kept_pages() * kPageTokens);
    first_live_ = 0;
  }
  const int pages = ceil_div(length, kPageTokens);
  release(pages, static_cast<int>(pages_.size()));
  pages_.resize(pages);
  owners_.resize(pages);
  return length_ = length;
}

}  // namespace llamacore
