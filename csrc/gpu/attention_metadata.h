// What the attention kernels and the indexer are told of a pass's tokens.
#pragma once

#include <algorithm>

#include "gpu/gpu_backend.h"
#include "gpu/page_pool.h"

namespace llamacore {

static_assert(kPageTokens == PAGE_TOKENS && kCacheBlock == CACHE_BLOCK);

// As in kernels/indexer.cl: how many whole blocks reach into a token's kept prefix, and into its window.
inline std::array<int, 2> count_candidates(const Slot& slot, int block) {
  const Window window = slot.sequence->window();
  const int whole = (slot.position + 1) / block;
  return {window.shifted(slot.position) ? std::min(ceil_div(window.keep, block), whole) : 0,
          whole - window.start(slot.position) / block};
}

// Writes the metadata that kernels/args.h describes.
class MetadataWriter {
 public:
  MetadataWriter(const Attention& attention, std::span<const Slot> slots)
      : a_(attention), slots_(slots), ints_(slots.size() * SLOT_INTS) {
    for (size_t first = 0, end = 0; first < slots.size(); first = end) {
      const auto alike = [&](const Slot& slot) {
        return slot.sequence == slots[first].sequence &&
               slot.meets_prefix(a_) == slots[first].meets_prefix(a_);
      };
      while (end < slots.size() && alike(slots[end])) ++end;
      add_run(first, end);
    }
  }

  // Tokens of one sequence that see its pages in the same way.
  struct Run {
    int first, end;
    bool prefix;
  };
  const std::vector<Run>& runs() const { return runs_; }
  std::vector<int32_t>& ints() { return ints_; }

  // Makes each token's views count its picks. Returns where it has listed their offsets.
  int add_picks(const Picks& picks) {
    const int start = size();
    for (size_t i = 0; const Slot& slot : slots_) {
      const auto [kept, recent] = count_candidates(slot, picks.block);
      int32_t* fields = &ints_[i++ * SLOT_INTS];
      fields[SLOT_KEPT] = std::min(kept, picks.picked) * picks.block;
      fields[SLOT_FIRST] = 0, fields[SLOT_END] = (std::min(recent, picks.picked) + 1) * picks.block;
      ints_.push_back((picks.rows.at(slot.sequence) + slot.position) * picks.room);
    }
    return start;
  }

  // As in kernels/segments.cl, for a tile with these first and last tokens.
  int segments(size_t first, size_t last, int segment) const {
    const int32_t *from = &ints_[first * SLOT_INTS], *to = &ints_[last * SLOT_INTS];
    return ceil_div<int>(to[SLOT_KEPT], segment) + ceil_div<int>(to[SLOT_END], segment) -
           from[SLOT_FIRST] / segment;
  }

 private:
  int size() const { return static_cast<int>(ints_.size()); }

  // Appends part of a page table. Returns the offset at which its entry 0 would be.
  int add_pages(const PageTable& table, int first, int end) {
    const int start = size() - first / kPageTokens;
    for (int page = first / kPageTokens; page * kPageTokens < end; ++page) ints_.push_back(table.slot(page));
    return start;
  }

  int add_rope_table(const RopeTables& tables) {
    const int start = size();
    ints_.resize(start + tables[a_.rope].size());
    std::ranges::transform(tables[a_.rope], ints_.begin() + start,
                           [](float x) { return std::bit_cast<int32_t>(x); });
    return start;
  }

  void add_run(size_t first, size_t end) {
    const Slot &leader = slots_[first], &last = slots_[end - 1];
    const PageTable& table = leader.sequence->page_table(a_);
    const Window window = table.window();
    const auto start_of = [&](const Slot& slot) {
      return a_.reach != 0 ? std::max(slot.position - a_.reach, 0) : window.start(slot.position);
    };
    const auto end_of = [&](const Slot& slot) {
      const int ahead = a_.reach != 0 ? a_.reach : INT_MAX;
      return slot.position + 1 + std::min(ahead, slot.seen_end(a_) - slot.position - 1);
    };
    const int kept = leader.meets_prefix(a_) ? window.keep : 0;
    std::array<int32_t, SLOT_INTS> fields{};
    fields[SLOT_KEPT] = kept, fields[SLOT_PREFIX_POSITION] = window.size - 1;
    fields[SLOT_PAGES] = add_pages(table, start_of(leader), end_of(last));
    fields[SLOT_PREFIX_PAGES] = add_pages(table, 0, kept);
    fields[SLOT_PREFIX_ROPE] = add_rope_table(leader.prefix_rope);
    for (size_t i = first; i < end; ++i) {
      const Slot& slot = slots_[i];
      fields[SLOT_POSITION] = slot.position, fields[SLOT_FIRST] = start_of(slot),
      fields[SLOT_END] = end_of(slot);
      fields[SLOT_ROPE] = add_rope_table(slot.rope);
      std::ranges::copy(fields, &ints_[i * SLOT_INTS]);
    }
    runs_.push_back({static_cast<int>(first), static_cast<int>(end), kept != 0});
  }

  const Attention& a_;
  std::span<const Slot> slots_;
  std::vector<int32_t> ints_;
  std::vector<Run> runs_;
};

inline AttentionArgs args_for(const Attention& a, std::span<const Slot> slots) {
  AttentionArgs args{};
  args.tokens = static_cast<int>(slots.size()), args.heads = a.heads, args.kv_heads = a.kv_heads;
  args.key_size = a.key_size, args.value_size = a.value_size;
  args.rope_pairs = std::min(static_cast<int>(slots[0].rope[a.rope].size()), a.key_size) / 2,
  args.split_pairs = a.split_pairs ? 1 : 0;
  const CacheTypes types = slots[0].sequence->layout().types;
  args.key_bits = static_cast<int>(types.keys), args.value_bits = static_cast<int>(types.values);
  args.position_bytes = static_cast<unsigned>(position_bytes(layer_page_bytes(a, types)));
  args.has_alibi = a.slopes.empty() ? 0 : 1, args.has_sinks = a.sinks.empty() ? 0 : 1;
  args.scale = a.scale, args.cap = a.cap;
  return args;
}

// Calls visit(first row, slots) for each run of sequences whose pages are in one pool, and of the same types.
template <class Visitor>
void for_pools(std::span<const Slot> slots, const Visitor& visit) {
  const auto types = [&](size_t i) { return slots[i].sequence->layout().types; };
  for (size_t first = 0, end = 0; first < slots.size(); first = end) {
    while (end < slots.size() && types(end).keys == types(first).keys &&
           types(end).values == types(first).values)
      ++end;
    visit(static_cast<int>(first), slots.subspan(first, end - first));
  }
}

}  // namespace llamacore
