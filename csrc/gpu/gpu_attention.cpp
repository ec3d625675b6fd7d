// The GPU back end's attention, and the indexer that picks the positions for sparse attention.
#include <algorithm>
#include <cmath>

#include "gpu/gpu_backend.h"
#include "gpu/page_pool.h"

namespace llamacore {
namespace {

static_assert(kPageTokens == PAGE_TOKENS && kCacheBlock == CACHE_BLOCK);

constexpr int kManyQueries = 32;  // of one KV head and sequence
constexpr int kMostSplits = 64;
constexpr size_t kMostRecordBytes = size_t{256} << 20;  // of the segments of a split context

constexpr int kIndexerThreads = 128;
constexpr int kMostBlockScores = 1 << 24;  // at once

// As in kernels/indexer.cl: how many whole blocks reach into a token's kept prefix, and into its window.
std::array<int, 2> count_candidates(const Slot& slot, int block) {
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
    int longest;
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
  int segments(size_t first, size_t last) const {
    const int32_t *from = &ints_[first * SLOT_INTS], *to = &ints_[last * SLOT_INTS];
    return ceil_div<int>(to[SLOT_KEPT], SEGMENT) + ceil_div<int>(to[SLOT_END], SEGMENT) -
           from[SLOT_FIRST] / SEGMENT;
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
    for (const float number : tables[a_.rope]) ints_.push_back(std::bit_cast<int32_t>(number));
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
    runs_.push_back(
        {static_cast<int>(first), static_cast<int>(end), fields[SLOT_END] - fields[SLOT_FIRST], kept != 0});
  }

  const Attention& a_;
  std::span<const Slot> slots_;
  std::vector<int32_t> ints_;
  std::vector<Run> runs_;
};

AttentionArgs args_for(const Attention& a, std::span<const Slot> slots) {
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

}  // namespace

const GpuBackend::HeadKernels& GpuBackend::head_kernels(const Attention& attention, const Slot& slot) const {
  const std::scoped_lock lock(mutex_);
  return heads_.at({attention, slot.sequence->layout().types});
}

const GpuBackend::AttentionMetadata& GpuBackend::metadata(const Attention& a, std::span<const Slot> slots,
                                                          const HeadKernels& kernels) {
  AttentionMetadata made{{slots[0].sequence, slots[0].position, slots.size(), a.slides, a.rope, a.reach,
                          a.sparse ? picks_.block : 0, &kernels}};
  if (const auto found = std::ranges::find(metadata_, made.key, &AttentionMetadata::key);
      found != metadata_.end())
    return *found;

  MetadataWriter writer(a, slots);
  std::vector<int32_t>& ints = writer.ints();
  const int group = a.heads / a.kv_heads;
  std::vector<MetadataWriter::Run> runs = writer.runs();
  if (a.sparse) {
    made.picks = writer.add_picks(picks_);
    runs.clear();
    for (int token = 0; token < std::ssize(slots); ++token) runs.push_back({token, token + 1, 0, false});
  }
  for (const int many : {0, 1}) {
    const int most = kernels.attention[many].variant.queries;
    made.tiles[many] = static_cast<int>(ints.size());
    for (const MetadataWriter::Run& run : runs) {
      const int first = run.first * group, count = (run.end - run.first) * group;
      if ((run.end - run.first > 1 && count >= kManyQueries) != (many != 0)) continue;
      // The last tokens see the most, so they start first.
      for (int i = (count - 1) / most * most; i >= 0; i -= most, ++made.tile_counts[many]) {
        const int size = std::min(most, count - i);
        ints.insert(ints.end(), {first + i, size});
        made.segments[many] = std::max(made.segments[many],
                                       writer.segments((first + i) / group, (first + i + size - 1) / group));
      }
      made.longest[many] = std::max(made.longest[many], run.longest);
      made.prefixes = made.prefixes || run.prefix;
    }
  }
  made.memory = list(ints);
  return metadata_.emplace_back(made);
}

// Returns the weights of a head's norm for a kernel to apply, or else applies it to the rows.
DeviceMemory* GpuBackend::fuse_norm(AttentionArgs& args, const Norm& head_norm, Rows rows, bool possible) {
  if (!head_norm) return nullptr;
  if (!possible || !head_norm.is_rms_of(args.key_size)) return norm(rows, head_norm, rows), nullptr;
  args.normed = 1, args.epsilon = head_norm.epsilon;
  return vector(head_norm.weight);
}

// The kernels have one scale for all queries, so those past the first period get the rest of theirs here.
void GpuBackend::apply_temperature(const Attention& a, std::span<const Slot> slots, Rows queries) {
  if (std::ranges::all_of(slots, [&](const Slot& slot) { return slot.query_scale(a) == a.scale; })) return;
  std::vector<int32_t> factors;
  for (const Slot& slot : slots) factors.push_back(std::bit_cast<int32_t>(slot.query_scale(a) / a.scale));
  modulate(queries, {Activation::kScale, 1}, {nullptr, queries.count, 1, list(factors)});
}

// Among how many groups each tile's context is split, so that few tiles still keep the device busy.
int GpuBackend::count_splits(const AttentionVariant& variant, const AttentionMetadata& meta, int many,
                             const Attention& a) const {
  const int groups = meta.tile_counts[many] * a.kv_heads,
            room = variant.groups_per_unit * info_.units / groups;
  if (variant.segmented) {
    const size_t bytes = sizeof(float) * groups * MOST_QUERIES * meta.segments[many] * (a.value_size + 2);
    const bool fits = bytes <= std::min({kMostRecordBytes, info_.memory / 16, info_.largest_buffer});
    return room > 1 && fits ? meta.segments[many] : 1;
  }
  const int steps = ceil_div(meta.longest[many], variant.program.threads);
  if (variant.reads_f16 || steps <= 2) return 1;
  return ceil_div(steps, ceil_div(steps, std::clamp(room, 1, std::min(steps, kMostSplits))));
}

void GpuBackend::store(const Attention& a, std::span<const Slot> all, Rows keys, Rows values) {
  for_pools(all, [&](int first, std::span<const Slot> slots) {
    const HeadKernels& kernels = head_kernels(a, slots[0]);
    DeviceMemory* ints = metadata(a, slots, kernels).memory;
    AttentionArgs args = args_for(a, slots);
    args.keys = at(keys.part(first, first)), args.values = at(values.part(first, first));
    DeviceMemory* weights = fuse_norm(args, a.k_norm, keys.part(first, first + args.tokens), true);
    with_cache(a, *slots[0].sequence, [&](DeviceMemory& cache) {
      launch(*kernels.store, slots.size() * a.kv_heads, 1,
             {&cache, ints, keys.memory, values.memory, weights}, args);
    });
  });
}

void GpuBackend::store_block_keys(const Indexer& indexer, std::span<const Slot> slots, DeviceMemory* metadata,
                                  const IndexerArgs& args) {
  std::vector<int32_t> ends;
  size_t count = 0;
  for (int token = 0; token < std::ssize(slots); ++token) {
    const int first = slots[token].position + 1 - indexer.block;
    if (first % indexer.block != 0) continue;
    ++count, ends.push_back(token);
    for (const double frequency : indexer.rope.frequencies) {
      for (const double number : {std::cos(first * frequency), std::sin(first * frequency)})
        ends.push_back(std::bit_cast<int32_t>(static_cast<float>(indexer.rope.magnitude * number)));
    }
  }
  if (count == 0) return;
  DeviceMemory *listed = list(ends), *weights = vector(indexer.k_norm.weight);
  Kernel& kernel = device_.kernel({"block_keys", kIndexerThreads});
  with_cache(indexer.cache, *slots[0].sequence, [&](DeviceMemory& cache) {
    launch(kernel, count, 1, {&cache, metadata, listed, weights}, args);
  });
}

void GpuBackend::select(const Indexer& indexer, std::span<const Slot> all, Rows queries, Rows keys) {
  picks_ = {indexer.block, indexer.picked, 0, {}};
  int candidates = 1, groups = 0;
  for (int row = 0; const Slot& slot : all) {
    const auto [kept, recent] = count_candidates(slot, indexer.block);
    picks_.rows[slot.sequence] = row++ - slot.position;
    picks_.room = std::max(
        picks_.room, (std::min(kept, indexer.picked) + std::min(recent, indexer.picked) + 1) * indexer.block);
    candidates = std::max(candidates, kept + recent);
    groups = std::max(groups, ceil_div(kept, kIndexerThreads) + ceil_div(recent, kIndexerThreads));
  }
  const Rows picks = temporary(kPicks, queries.count, picks_.room);
  norm(queries, indexer.q_norm, queries);

  for_pools(all, [&](int first, std::span<const Slot> slots) {
    Attention a = indexer.cache;
    a.rope = 0;  // for the queries' tables. It has no keys to rotate.
    const auto tokens = static_cast<int>(slots.size());
    std::unique_lock lock(mutex_);
    HeadKernels& kernels = heads_[{a, slots[0].sequence->layout().types}];
    kernels.store = &device_.kernel({"store", kIndexerThreads});
    for (AttentionChoice& unused : kernels.attention) unused.variant.queries = MOST_QUERIES;
    lock.unlock();
    store(a, slots, {}, keys.part(first, first + tokens));

    DeviceMemory* ints = metadata(a, slots, kernels).memory;
    IndexerArgs args{args_for(a, slots),          indexer.block, indexer.picked, 0, candidates, picks_.room,
                     at(picks.part(first, first))};
    args.cache.heads = indexer.heads, args.cache.queries = at(queries.part(first, first));
    args.cache.rope_pairs = static_cast<int>(indexer.rope.frequencies.size());
    args.cache.epsilon = indexer.k_norm.epsilon;
    store_block_keys(indexer, slots, ints, args);

    Kernel& score = device_.kernel({"score_blocks", kIndexerThreads});
    for (const int round = std::max(1, kMostBlockScores / candidates); args.first < tokens;
         args.first += round) {
      const Rows scores = temporary(kFloats, std::min(round, tokens - args.first), candidates);
      with_cache(a, *slots[0].sequence, [&](DeviceMemory& cache) {
        launch(score, scores.count, groups, {scores.memory, &cache, ints, queries.memory}, args);
      });
      launch(device_.kernel({"pick_blocks", kIndexerThreads}), scores.count, 1,
             {picks.memory, scores.memory, ints}, args);
    }
  });
}

void GpuBackend::attend(Rows out, const Attention& a, std::span<const Slot> all, Rows queries) {
  for_pools(all, [&](int first, std::span<const Slot> slots) {
    const HeadKernels& kernels = head_kernels(a, slots[0]);
    const AttentionMetadata& meta = metadata(a, slots, kernels);
    AttentionArgs args = args_for(a, slots);
    args.out = at(out.part(first, first)), args.queries = at(queries.part(first, first));
    const int heads = args.tokens * a.heads;
    const Rows own = queries.part(first, first + args.tokens);
    const bool fuses = kernels.attention[0].variant.fuses_norm && kernels.attention[1].variant.fuses_norm;
    DeviceMemory* weights = fuse_norm(args, a.q_norm, own, fuses && a.temperature == 0);
    apply_temperature(a, slots, own);

    for (const int many : {0, 1}) {
      const AttentionVariant& variant = kernels.attention[many].variant;
      const int groups = meta.tile_counts[many] * a.kv_heads;
      if (groups == 0) continue;
      args.tiles = meta.tiles[many], args.splits = count_splits(variant, meta, many, a);
      DeviceMemory* input = queries.memory;
      if (variant.reads_f16) {
        input = temporary(kF16Input, 2 * heads, round_up(a.key_size, kCacheBlock) / 2).memory;
        launch(*kernels.queries, heads, meta.prefixes ? 2 : 1, {input, meta.memory, queries.memory, weights},
               args);
      }
      const int records = (variant.segmented ? groups * MOST_QUERIES : heads) * args.splits;
      DeviceMemory* results =
          args.splits == 1 ? out.memory : temporary(kFloats, records, a.value_size + 2).memory;
      DeviceMemory *slopes = vector(a.slopes), *sinks = vector(a.sinks);
      args.keys = meta.picks;
      with_cache(a, *slots[0].sequence, [&](DeviceMemory& cache) {
        const auto run = [&](auto... picks) {
          launch(*kernels.attention[many].kernel, groups, args.splits,
                 {results, &cache, meta.memory, input, slopes, sinks, weights, picks...}, args);
        };
        a.sparse ? run(temporaries_[kPicks].last()) : run();
      });
      const auto merge = [&](auto... more) {
        launch(*kernels.merge, groups, variant.queries, {out.memory, results, meta.memory, more...}, args);
      };
      if (args.splits > 1) variant.segmented ? merge(sinks) : merge();
    }
  });
}

}  // namespace llamacore
