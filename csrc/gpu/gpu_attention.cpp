// The GPU back end's attention.
#include <algorithm>

#include "gpu/attention_metadata.h"

namespace llamacore {
namespace {

constexpr int kManyQueries = 32;                        // of one KV head and sequence
constexpr int kGroupsPerUnit = 8;                       // that keep a device's memory busy
constexpr int kLongestUnsplit = 256;                    // positions
constexpr size_t kMostRecordBytes = size_t{256} << 20;  // of the segments of a split context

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
    for (int token = 0; token < std::ssize(slots); ++token) runs.push_back({token, token + 1, false});
  }
  const int least = std::max(kManyQueries, kernels.attention[1].variant.queries);
  for (const int many : {0, 1}) {
    const int most = kernels.attention[many].variant.queries,
              segment = kernels.attention[many].variant.segment;
    made.tiles[many] = static_cast<int>(ints.size());
    for (const MetadataWriter::Run& run : runs) {
      const int first = run.first * group, count = (run.end - run.first) * group;
      if ((run.end - run.first > 1 && count >= least) != (many != 0)) continue;
      // The last tokens see the most, so they start first.
      for (int i = (count - 1) / most * most; i >= 0; i -= most, ++made.tile_counts[many]) {
        const int size = std::min(most, count - i);
        ints.insert(ints.end(), {first + i, size});
        made.segments[many] =
            std::max(made.segments[many],
                     writer.segments((first + i) / group, (first + i + size - 1) / group, segment));
      }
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
  const int groups = meta.tile_counts[many] * a.kv_heads, segments = meta.segments[many];
  const size_t bytes = sizeof(float) * groups * MOST_QUERIES * segments * (a.value_size + 2);
  const bool fits = bytes <= std::min({kMostRecordBytes, info_.memory / 16, info_.largest_buffer});
  const bool pays =
      2 * groups <= kGroupsPerUnit * info_.units && segments * variant.segment > kLongestUnsplit;
  return variant.kind != AttentionVariant::kManyOnTensorCores && pays && fits ? segments : 1;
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

// It saves a launch where each sequence has one token and one tile.
void GpuBackend::store_and_attend(Rows out, const Attention& a, std::span<const Slot> slots, Rows queries,
                                  Rows keys, Rows values) {
  const auto fuses = [&](const Slot& slot) {
    const CacheTypes types = slot.sequence->layout().types;
    return slot.position + 1 == slot.end && types.keys == CacheType::kF16 && types.values == CacheType::kF16;
  };
  const AttentionVariant& few = head_kernels(a, slots[0]).attention[0].variant;
  if (few.kind == AttentionVariant::kFewOnTensorCores && a.heads / a.kv_heads <= few.queries &&
      std::ranges::all_of(slots, fuses))
    return attend(out, a, slots, queries, keys, values);
  Accelerator::store_and_attend(out, a, slots, queries, keys, values);
}

void GpuBackend::attend(Rows out, const Attention& a, std::span<const Slot> all, Rows queries, Rows keys,
                        Rows values) {
  last_matvec_ = nullptr;  // the next has the time of attention to load its weights
  for_pools(all, [&](int first, std::span<const Slot> slots) {
    const HeadKernels& kernels = head_kernels(a, slots[0]);
    const AttentionMetadata& meta = metadata(a, slots, kernels);
    AttentionArgs args = args_for(a, slots);
    args.out = at(out.part(first, first)), args.queries = at(queries.part(first, first));
    const int heads = args.tokens * a.heads;
    const Rows own = queries.part(first, first + args.tokens);
    const bool fuses = std::ranges::none_of(kernels.attention, [](const AttentionChoice& choice) {
      return choice.variant.kind == AttentionVariant::kPortable;
    });
    AttentionArgs of_keys = args;
    DeviceMemory* key_weights = keys.count != 0 ? fuse_norm(of_keys, a.k_norm, keys, true) : nullptr;
    args.stores = keys.count != 0 ? 1 : 0, args.keys_normed = of_keys.normed,
    args.keys_epsilon = of_keys.epsilon;
    args.keys = a.sparse ? meta.picks : at(keys), args.values = at(values);
    DeviceMemory* weights = fuse_norm(args, a.q_norm, own, fuses && a.temperature == 0);
    apply_temperature(a, slots, own);

    for (const int many : {0, 1}) {
      const AttentionVariant& variant = kernels.attention[many].variant;
      const int groups = meta.tile_counts[many] * a.kv_heads;
      if (groups == 0) continue;
      args.tiles = meta.tiles[many], args.splits = count_splits(variant, meta, many, a);
      DeviceMemory* input = queries.memory;
      if (variant.kind == AttentionVariant::kManyOnTensorCores) {
        input = temporary(kF16Input, 2 * heads, round_up(a.key_size, kCacheBlock) / 2).memory;
        launch(*kernels.queries, ceil_div<size_t>(heads, kernels.queries->threads / LANES),
               meta.prefixes ? 2 : 1, {input, meta.memory, queries.memory, weights}, args);
      }
      const int records = groups * MOST_QUERIES * args.splits;
      DeviceMemory* results =
          args.splits == 1 ? out.memory : temporary(kFloats, records, a.value_size + 2).memory;
      DeviceMemory *slopes = vector(a.slopes), *sinks = vector(a.sinks);
      const bool decodes = variant.kind == AttentionVariant::kFewOnTensorCores;
      args.span = args.splits == 1 ? meta.segments[many]
                  : decodes        ? ceil_div(groups * args.splits, 2 * info_.units)  // one wave

                            : 1;
      with_cache(a, *slots[0].sequence, [&](DeviceMemory& cache) {
        const auto run = [&](auto... more) {
          launch(*kernels.attention[many].kernel, groups, ceil_div(args.splits, args.span),
                 {results, &cache, meta.memory, input, slopes, sinks, weights, more...}, args);
        };
        a.sparse  ? run(temporaries_[kPicks].last())
        : decodes ? run(keys.memory, values.memory, key_weights)
                  : run();
      });
      if (args.splits > 1)
        launch(device_.kernel(variant.fold), groups, MOST_QUERIES * ceil_div<int>(a.value_size, FOLD_WIDTH),
               {out.memory, results, meta.memory, sinks}, args);
    }
  });
}

}  // namespace llamacore
