// The GPU back end's indexer, which picks the positions for sparse attention.
#include <algorithm>

#include "gpu/attention_metadata.h"
#include "model/batch.h"

namespace llamacore {
namespace {

constexpr int kIndexerThreads = 128;
constexpr int kMostBlockScores = 1 << 24;  // at once

}  // namespace

void GpuBackend::store_block_keys(const Indexer& indexer, std::span<const Slot> slots, DeviceMemory* metadata,
                                  const IndexerArgs& args) {
  std::vector<int32_t> ends;
  std::vector<float> table(2 * indexer.rope.frequencies.size());
  size_t count = 0;
  for (int token = 0; token < std::ssize(slots); ++token) {
    const int first = slots[token].position + 1 - indexer.block;
    if (first % indexer.block != 0) continue;
    ++count, ends.push_back(token);
    write_rope_table(table.data(), indexer.rope, {first, first, first});
    for (const float number : table) ends.push_back(std::bit_cast<int32_t>(number));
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

}  // namespace llamacore
