#include "kv/sequence.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "kv/draft_cache.h"

namespace llamacore {
namespace {

constexpr int kMaxLength = 1 << 30;

}  // namespace

Sequence::Sequence(std::shared_ptr<Budget> budget, CacheLayout layout, Window window, Lora lora)
    : budget_(std::move(budget)), layout_(std::move(layout)), lora_(std::move(lora)), states_(layout_.state) {
  window.size = std::min(window.size, kMaxLength);
  if (window.keep < 0 || window.keep >= window.size)
    fail<std::invalid_argument>("keep must be from 0 to ", int64_t{window.size} - 1, ", not ", window.keep);
  page_tables_.emplace_back(window, layout_.pages);
  if (layout_.sliding_pages.bytes() == 0) return;
  page_tables_.emplace_back(layout_.sliding_window < window.size ? Window{layout_.sliding_window, 0} : window,
                            layout_.sliding_pages);
}

size_t Sequence::bytes_for(int tokens) const {
  size_t bytes = tokens > 0 ? Snapshots::kMost * states_.bytes() : 0;
  for (const PageTable& table : page_tables_)
    bytes += std::clamp(tokens, 0, table.window().size) * table.token_bytes();
  return bytes;
}

Sequence Sequence::fork() const {
  Sequence twin = *this;
  twin.states_.drop_spare(0);
  if (draft_cache) twin.draft_cache = std::make_shared<DraftCache>(*draft_cache);
  return twin;
}

void Sequence::reserve(int count, int drafts) {
  if (count < 0 || count > kMaxLength - length_)
    fail<std::invalid_argument>("a sequence is limited to ", kMaxLength, " tokens");
  if (drafts < 0 || drafts > count)
    fail<std::invalid_argument>(count, " tokens cannot hold ", drafts, " drafts");
  size_t missing = states_.missing_bytes(1 + drafts);
  for (PageTable& table : page_tables_) {
    table.forget(length_);
    missing += table.missing_bytes(length_, length_ + count);
  }
  if (missing != 0) budget_->check(missing);
  for (PageTable& table : page_tables_) table.take(budget_, length_, length_ + count);
  states_.take(budget_, 1 + drafts);
}

void Sequence::commit(int count, int rejected) {
  states_.commit(length_ += count - rejected, rejected, /*decoded=*/count == states_.wanted());
  if (rejected > 0) truncate(length_);
}

int Sequence::reach(int length) const {
  length = std::clamp(length, 0, length_);
  for (int last = -1; std::exchange(last, length) != length; length = states_.reach(length)) {
    for (const PageTable& table : page_tables_) length = table.reach(length);
  }
  return length;
}

int Sequence::truncate(int length) {
  length_ = reach(length);
  for (PageTable& table : page_tables_) table.truncate(length_);
  states_.truncate(length_);
  if (length_ == 0) draft_cache = nullptr;
  if (draft_cache) draft_cache->truncate(length_);
  return length_;
}

void Sequence::adopt(const Sequence& other, int length) {
  const CacheTypes types = other.layout_.types;
  if (other.budget_ != budget_ || types.keys != layout_.types.keys || types.values != layout_.types.values ||
      other.lora_ != lora_)
    fail<std::invalid_argument>("the sequences differ in their model, adapter or cache types");
  Sequence prefix = other.fork();
  prefix.truncate(std::min({length, window().size, other.window().size}));
  prefix.states_.drop_earlier();
  for (size_t i = 0; i < page_tables_.size(); ++i)
    prefix.page_tables_[i].set_window(page_tables_[i].window());
  *this = std::move(prefix);
}

void Sequence::restore(int length, std::array<int, 2> gap_ends) {
  Sequence fresh(budget_, layout_, window(), lora_);
  size_t bytes = length > 0 ? states_.bytes() : 0;
  for (size_t i = 0; PageTable& table : fresh.page_tables_) {
    const int gap_end = gap_ends[i++];
    if (length < 0 || length > kMaxLength || gap_end < 0 || gap_end % kPageTokens != 0 ||
        gap_end > table.window().start(length))
      fail<std::invalid_argument>("a sequence of ", length, " tokens cannot have a gap up to ", gap_end);
    table.start_after(gap_end);
    bytes += table.missing_bytes(0, table.gap().first) + table.missing_bytes(table.gap().end, length);
  }
  budget_->check(bytes);
  for (PageTable& table : fresh.page_tables_) {
    table.take(budget_, 0, table.gap().first);
    table.take(budget_, table.gap().end, length);
  }
  if (length > 0) {
    fresh.states_.take(budget_, 1);
    fresh.commit(length);
  }
  *this = std::move(fresh);
}

}  // namespace llamacore
