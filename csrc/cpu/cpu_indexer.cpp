// The CPU back end's indexer, which picks the positions for sparse attention.
#include <algorithm>
#include <cmath>

#include "cpu/cpu_backend.h"
#include "model/batch.h"

namespace llamacore {
namespace {

constexpr int kMostQueries = 64;  // that are scored together, each against every block

// That of a saved value.
const Format& format_of(const Sequence& sequence) {
  const CacheType type = sequence.layout().types.values;
  return format_named(type == CacheType::kF16 ? "F16" : type == CacheType::kQ8_0 ? "Q8_0" : "Q4_0");
}

// Reads a cached key as a row of `format_of`. The cache's 4-bit codes are signed, and Q4_0's are offset by 8.
void read_key(uint8_t* row, const Backend& backend, const Indexer& indexer, const Sequence& sequence,
              int position) {
  backend.read_positions({position, 1, row, 0}, indexer.cache, sequence);
  if (sequence.layout().types.values != CacheType::kQ4_0) return;
  const Format& format = format_of(sequence);
  for (size_t block = 0; block < format.bytes(indexer.cache.value_size); block += format.block_bytes) {
    for (int i = sizeof(uint16_t); i < format.block_bytes; ++i) row[block + i] ^= 0x88;
  }
}

void rotate(float* head, std::span<const float> table) {
  for (size_t j = 0, half = table.size() / 2; j < half; ++j) {
    const float x = head[j], y = head[j + half], cos = table[2 * j], sin = table[2 * j + 1];
    head[j] = x * cos - y * sin, head[j + half] = y * cos + x * sin;
  }
}

// The whole blocks that reach into a query's window, and into the prefix that a context shift has kept.
struct Candidates {
  Candidates(const Indexer& indexer, const Slot& slot) {
    const Window window = slot.sequence->window();
    const int whole = (slot.position + 1) / indexer.block;
    recent = {window.start(slot.position) / indexer.block, whole};
    if (window.shifted(slot.position)) kept = {0, std::min(ceil_div(window.keep, indexer.block), whole)};
  }
  int count() const { return kept.end + recent.end - recent.first; }

  Gap kept, recent;
};

// Of two blocks that are equally good, the earlier one is picked. `recent` starts at the query's own first.
std::vector<Gap> pick(const Indexer& indexer, const Slot& slot, const float* kept, const float* recent) {
  const Candidates candidates(indexer, slot);
  const int in_prefix = candidates.kept.end, size = indexer.block;
  std::vector<std::pair<float, int>> order;
  for (int i = 0; i < candidates.count(); ++i) {
    const float score = i < in_prefix ? kept[i] : recent[i - in_prefix];
    order.emplace_back(-score, i);
  }
  std::ranges::nth_element(order, order.begin() + indexer.picked);
  order.resize(indexer.picked);
  std::ranges::sort(order, {}, &std::pair<float, int>::second);

  const Window window = slot.sequence->window();
  std::vector<Gap> parts;
  const auto add = [&](int first, int end) {
    if (first >= end) return;
    if (parts.empty() || parts.back().end != first) parts.push_back({first, end});
    parts.back().end = end;
  };
  const auto add_recent = [&](int block) {
    add(std::max(block * size, window.start(slot.position)),
        std::min(block * size + size, slot.position + 1));
  };
  for (const auto& [score, i] : order)
    i < in_prefix ? add(i * size, std::min(i * size + size, window.keep))
                  : add_recent(candidates.recent.first + i - in_prefix);
  add_recent(candidates.recent.end);
  return parts;
}

}  // namespace

// A block's key is made from the cached ones, whether or not they are of this pass, so batching changes no
// bit.
void CpuBackend::store_block_keys(const Indexer& indexer, std::span<const Slot> slots, Rows keys) {
  store(indexer.cache, slots, {}, keys);
  std::vector<Slot> ends;
  std::ranges::copy_if(slots, std::back_inserter(ends),
                       [&](const Slot& slot) { return (slot.position + 1) % indexer.block == 0; });
  if (ends.empty()) return;
  keys = keys.part(0, static_cast<int>(ends.size()));
  pool_.run(keys.count, [&](int row, int thread) {
    const Sequence& sequence = *ends[row].sequence;
    const Format& format = format_of(sequence);
    const int first = ends[row].position + 1 - indexer.block;
    auto* bytes = scratch_[thread].weights.get<uint8_t>(format.bytes(keys.width));
    auto* numbers = scratch_[thread].floats.get<float>(keys.width);
    std::fill_n(keys[row], keys.width, 0.0F);
    for (int position = first; position < first + indexer.block; ++position) {
      read_key(bytes, *this, indexer, sequence, position);
      llamacore::dequantize(format, numbers, bytes, keys.width);
      kernels_.add_scaled(keys[row], numbers, 1.0F / static_cast<float>(indexer.block), keys.width);
    }
    kernels_.rms_norm(keys[row], keys[row], indexer.k_norm.weight.data(), indexer.k_norm.epsilon, keys.width);
    write_rope_table(numbers, indexer.rope, {first, first, first});
    rotate(keys[row], {numbers, 2 * indexer.rope.frequencies.size()});
  });
  store(indexer.cache, ends, {}, keys);
}

// [slot][block], for slots of one sequence. The blocks' keys form a matrix, in the cache's own format.
std::vector<float> CpuBackend::block_scores(const Indexer& indexer, std::span<const Slot> slots, Rows queries,
                                            Gap blocks, RopeTables Slot::* tables) {
  const Sequence& sequence = *slots[0].sequence;
  const int count = blocks.end - blocks.first, size = indexer.cache.value_size;
  if (count == 0) return {};
  Matrix matrix{"indexer", &format_of(sequence), count, size, nullptr, nullptr};
  std::vector<uint8_t> keys(matrix.bytes());
  matrix.source = keys.data();
  pool_.run(count, [&](int i, int /*thread*/) {
    const int last = (blocks.first + i + 1) * indexer.block - 1;
    read_key(&keys[i * matrix.row_bytes()], *this, indexer, sequence, last);
  });

  std::vector<float> rotated(queries.data, queries.data + queries.size());
  const Rows heads = Rows{rotated.data(), queries.count, queries.width}.reshaped(size);
  for (int row = 0; row < heads.count; ++row) rotate(heads[row], (slots[row / indexer.heads].*tables)[0]);
  const Rows products{intermediate_.get<float>(static_cast<size_t>(heads.count) * count), heads.count, count};
  linear({{products, Linear{&matrix, {}}}}, heads);

  std::vector<float> scores(slots.size() * count);
  pool_.run(queries.count, [&](int token, int /*thread*/) {
    float* sums = &scores[static_cast<size_t>(token) * count];
    for (int head = 0; head < indexer.heads; ++head) {
      const float* row = products[token * indexer.heads + head];
      for (int i = 0; i < count; ++i) sums[i] += row[i] > 0 ? row[i] : 0;  // a NaN could not be sorted
    }
  });
  return scores;
}

void CpuBackend::select(const Indexer& indexer, std::span<const Slot> slots, Rows queries, Rows keys) {
  store_block_keys(indexer, slots, keys);
  norm(queries, indexer.q_norm, queries);
  selection_.clear();
  for (int first = 0, end = 0; first < queries.count; first = end) {
    end = first + std::min(kMostQueries, slots[first].end - slots[first].position);
    const std::span<const Slot> some = slots.subspan(first, end - first);
    std::vector<std::pair<int, std::vector<Gap>*>> choosy;
    for (int i = 0; const Slot& slot : some) {
      if (Candidates(indexer, slot).count() > indexer.picked)
        choosy.emplace_back(i, &selection_[{slot.sequence, slot.position}]);
      ++i;
    }
    if (choosy.empty()) continue;

    const Candidates earliest(indexer, some.front()), latest(indexer, some.back());
    const Gap all{earliest.recent.first, latest.recent.end};
    const std::vector<float> recent = block_scores(indexer, some, queries.part(first, end), all, &Slot::rope);
    const std::vector<float> kept =
        block_scores(indexer, some, queries.part(first, end), latest.kept, &Slot::prefix_rope);
    pool_.run(static_cast<int>(choosy.size()), [&](int item, int /*thread*/) {
      const size_t i = choosy[item].first, skipped = Candidates(indexer, some[i]).recent.first - all.first;
      *choosy[item].second = pick(indexer, some[i], kept.data() + i * latest.kept.end,
                                  recent.data() + i * (all.end - all.first) + skipped);
    });
  }
}

}  // namespace llamacore
