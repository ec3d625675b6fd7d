// The CPU back end's KV cache and attention.
#include <algorithm>
#include <array>
#include <limits>

#include "base/bits.h"
#include "cpu/cpu_backend.h"
#include "cpu/head_layout.h"

namespace llamacore {
namespace {

// One KV head's share of a sequence's pages.
struct Head : HeadLayout {
  Head(const Attention& a, const Sequence& sequence, int index)
      : HeadLayout(a, sequence.layout().types),
        key_offset(sequence.layout().offsets[a.owner] + index * bytes()),
        value_offset(key_offset + keys.bytes()) {}

  size_t key_offset, value_offset;
};

// Calls visit(head, page, place in the page, saved bytes) for each head of each position.
template <class Visitor>
void for_heads(const Attention& a, const Sequence& sequence, Positions positions, const Visitor& visit) {
  for (int i = 0; i < positions.count; ++i) {
    const int position = positions.first + i;
    for (int index = 0; index < a.kv_heads; ++index) {
      const Head head(a, sequence, index);
      visit(head, sequence.page_table(a).pages()[position / kPageTokens], position % kPageTokens,
            positions.bytes + i * positions.stride + index * head.bytes() / kPageTokens);
    }
  }
}

// A Hadamard transform of each block, unnormalized: it multiplies the sum of squares by 32.
void hadamard(float* x, int size) {
  for (float* block = x; block < x + size; block += kCacheBlock) {
    for (int stage = 0; stage < 5; ++stage) {
      std::array<float, kCacheBlock> next;  // NOLINT(*-member-init)
      for (size_t i = 0; i < kCacheBlock / 2; ++i) {
        next[i] = block[2 * i] + block[2 * i + 1];
        next[i + kCacheBlock / 2] = block[2 * i] - block[2 * i + 1];
      }
      std::ranges::copy(next, block);
    }
  }
}

// A key or a query as the cache needs it: scaled, rotated by RoPE, and padded.
//
// Keys have a few large dimensions, which would take all of a quantized block's range. An orthogonal
// transform spreads them out, and changes no score if the queries get it too.
void prepare_key(float* __restrict out, const PageBlocks& keys, const Attention& a, const float* in,
                 const RopeTables& tables, float scale) {
  const std::span<const float> table = tables[a.rope];
  const size_t size = a.key_size, half = table.size() / 2;
  const bool is_quantized = keys.type != CacheType::kF16;
  if (is_quantized) scale *= 0.17677669F;  // 1 / sqrt(kCacheBlock)
  const auto rotate = [&](auto step, size_t apart) {
    for (size_t j = 0; j < half; ++j) {
      const float x = in[j * step], y = in[j * step + apart], cos = table[2 * j], sin = table[2 * j + 1];
      out[j * step] = scale * (x * cos - y * sin);
      out[j * step + apart] = scale * (y * cos + x * sin);
    }
  };
  a.split_pairs ? rotate(std::integral_constant<size_t, 1>(), half)
                : rotate(std::integral_constant<size_t, 2>(), 1);
  for (size_t i = table.size(); i < size; ++i) out[i] = scale * in[i];
  std::fill(out + size, out + keys.size, 0.0F);
  if (is_quantized) hadamard(out, keys.size);
}

// Consecutive queries of one KV head. Query i is member i % group of the group, in slot i / group.
struct Run {
  int first, count;
};

// Null if the query sees all of its window.
const std::vector<Gap>* selected(const Selection& selection, const Attention& a, const Slot& slot) {
  const auto found = a.sparse ? selection.find({slot.sequence, slot.position}) : selection.end();
  return found != selection.end() ? &found->second : nullptr;
}

// Queries share a tile if they read the same pages in the same way, and no thread is left without a tile.
// Large tiles read less memory, but each thread needs several if all are to finish together.
std::vector<Run> tile_runs(const Attention& a, std::span<const Slot> slots, const Selection& selection,
                           int threads) {
  constexpr int kTilesEach = 8;
  const int group = a.heads / a.kv_heads;
  const auto each = ceil_div<int64_t>(std::ssize(slots) * a.heads, threads);
  const auto large = std::min<int64_t>(each / kTilesEach / kRegisterQueries * kRegisterQueries, kMaxQueries);
  const auto most = std::max(large, std::min<int64_t>(each, kRegisterQueries));
  std::vector<Run> runs;
  for (int i = 0; i < std::ssize(slots) * group; ++i) {
    const auto joins = [&](const Run& run) {
      const Slot &leader = slots[run.first / group], &slot = slots[i / group];
      return run.count < most && slot.sequence == leader.sequence &&
             slot.meets_prefix(a) == leader.meets_prefix(a) &&
             selected(selection, a, slot) == selected(selection, a, leader);
    };
    if (runs.empty() || !joins(runs.back())) runs.push_back({i, 0});
    ++runs.back().count;
  }
  return runs;
}

}  // namespace

void CpuBackend::read_positions(Positions out, const Attention& a, const Sequence& sequence) const {
  for_heads(a, sequence, out, [](const Head& head, const uint8_t* page, int place, uint8_t* bytes) {
    head.keys.get(bytes, place, page + head.key_offset);
    head.values.get(bytes + head.keys.position_bytes(), place, page + head.value_offset);
  });
}

void CpuBackend::write_positions(const Sequence& sequence, const Attention& a, Positions in) const {
  for_heads(a, sequence, in, [](const Head& head, uint8_t* page, int place, const uint8_t* bytes) {
    head.keys.put(page + head.key_offset, place, bytes);
    head.values.put(page + head.value_offset, place, bytes + head.keys.position_bytes());
  });
}

void CpuBackend::store(const Attention& a, std::span<const Slot> slots, Rows keys, Rows values) {
  if (a.k_norm) norm(keys, a.k_norm, keys);
  const size_t key_size = a.key_size, value_size = a.value_size;
  const size_t capacity = std::max(key_size, value_size) + kCacheBlock;
  pool_.run(a.kv_heads, [&](int index, int thread) {
    auto* numbers = scratch_[thread].floats.get<float>(2 * capacity);
    auto* blocks = reinterpret_cast<uint8_t*>(numbers + capacity);
    for (int token = 0; const Slot& slot : slots) {
      const Head head(a, *slot.sequence, index);
      const auto put = [&](const PageBlocks& layout, size_t offset) {
        kernels_.to_cache_blocks(blocks, layout.type, numbers, layout.size);
        layout.put(slot.sequence->page_table(a).pages()[slot.position / kPageTokens] + offset,
                   slot.position % kPageTokens, blocks);
      };
      if (token + kRowsAhead < std::ssize(slots)) {
        prefetch_part(keys[token + kRowsAhead] + index * key_size, key_size);
        prefetch_part(values[token + kRowsAhead] + index * value_size, value_size);
      }
      prepare_key(numbers, head.keys, a, keys[token] + index * key_size, slot.rope, 1);
      put(head.keys, head.key_offset);
      std::copy_n(values[token++] + index * value_size, value_size, numbers);
      std::fill(numbers + value_size, numbers + head.values.size, 0.0F);
      put(head.values, head.value_offset);
    }
  });
}

void CpuBackend::attend(Rows out, const Attention& a, std::span<const Slot> slots, Rows queries) {
  if (a.q_norm) norm(queries, a.q_norm, queries);
  const int group = a.heads / a.kv_heads;
  const size_t query_size = a.query_size(), value_size = a.value_size;
  const std::vector<Run> runs = tile_runs(a, slots, selection_, pool_.threads());
  const auto tiles = static_cast<int>(runs.size());

  pool_.run(a.kv_heads * tiles, [&](int item, int thread) {
    const int kv_head = item / tiles;
    const Run run = runs[item % tiles];
    const auto token = [&](int r) { return (run.first + r) / group; };
    const auto head = [&](int r) { return kv_head * group + (run.first + r) % group; };
    const Slot& leader = slots[token(0)];
    const PageTable& table = leader.sequence->page_table(a);
    const Window window = table.window();
    const Head cached(a, *leader.sequence, kv_head);
    const size_t key_stride = cached.keys.size, stride = cached.values.size;

    auto* sums = scratch_[thread].floats.get<float>(kMaxQueries * (2 * stride + key_stride));
    float *q = sums + kMaxQueries * stride, *latent_q = a.latent ? q + kMaxQueries * key_stride : nullptr;
    std::fill_n(sums, run.count * stride, 0.0F);
    std::array<Query, kMaxQueries> states;  // NOLINT(*-member-init)
    for (int r = 0; r < run.count; ++r) {
      prefetch_part(queries[token(r)] + head(r) * query_size, query_size);
      states[r].max = a.sinks.empty() ? -std::numeric_limits<float>::infinity() : a.sinks[head(r)];
      states[r].sum = a.sinks.empty() ? 0 : 1;
      states[r].slope = a.slopes.empty() ? 0 : a.slopes[head(r)];
    }

    const auto pass = [&](bool prefix) {
      for (int r = 0; r < run.count; ++r) {
        const Slot& slot = slots[token(r)];
        const float* query = queries[token(r)] + head(r) * query_size;
        const float scale = slot.query_scale(a);
        prepare_key(q + r * key_stride, cached.keys, a, query + query_size - a.key_size,
                    prefix ? slot.prefix_rope : slot.rope, scale);
        if (a.latent) {
          kernels_.activate(latent_q + r * stride, query, nullptr, {Activation::kScale, scale}, a.value_size);
          std::fill_n(latent_q + r * stride + value_size, stride - value_size, 0.0F);
        }
        const int end = slot.seen_end(a);
        states[r].position = prefix ? window.size - 1 : slot.position;
        states[r].first = prefix ? 0 : window.start(slot.position);
        states[r].end = prefix ? window.keep : end;
        if (a.reach != 0) {
          states[r].first = std::max(slot.position - a.reach, 0);
          states[r].end = slot.position + 1 + std::min(a.reach, end - slot.position - 1);
        }
      }
      const AttentionTile tile{run.count,
                               states.data(),
                               q,
                               latent_q,
                               sums,
                               cached.keys.size,
                               cached.values.size,
                               leader.sequence->layout().types,
                               table.pages(),
                               cached.key_offset,
                               cached.value_offset,
                               a.cap};
      const std::vector<Gap>* parts = selected(selection_, a, leader);
      if (parts == nullptr) return kernels_.attend(tile);
      const Gap seen{states[0].first, states[0].end};
      for (const Gap part : *parts) {
        if (part.first < seen.first || part.end > seen.end) continue;  // it belongs to the other pass
        for (Query& state : std::span(states.data(), run.count))
          state.first = part.first, state.end = part.end;
        kernels_.attend(tile);
      }
    };
    if (leader.meets_prefix(a)) pass(true);
    pass(false);

    for (int r = 0; r < run.count; ++r) {
      float* to = out[token(r)] + head(r) * value_size;
      const float inverse = 1 / states[r].sum;
      for (size_t i = 0; i < value_size; ++i) to[i] = sums[r * stride + i] * inverse;
    }
  });
}

}  // namespace llamacore
