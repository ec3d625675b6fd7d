// The CPU back end's cache pages and attention. kernel_set.h gives the layout of a head in a page.
#include <algorithm>
#include <array>
#include <limits>

#include "base/bits.h"
#include "cpu/cpu_backend.h"

namespace llamacore {
namespace {

size_t padded(int size) { return round_up(size, kValueStep); }
size_t key_bytes(const Attention& a) { return sizeof(uint16_t) * kPageTokens * a.key_size; }
size_t head_bytes(const Attention& a) {
  return key_bytes(a) + sizeof(uint16_t) * kPageTokens * padded(a.value_size);
}
size_t head_offset(const Attention& a, int head) { return a.page_offset + head * head_bytes(a); }

// out = scale * in, with the leading pairs turned.
void rotate(float* __restrict out, const float* in, size_t size, std::span<const float> turn, float scale) {
  for (size_t i = 0; i < turn.size(); i += 2) {
    out[i] = scale * (in[i] * turn[i] - in[i + 1] * turn[i + 1]);
    out[i + 1] = scale * (in[i + 1] * turn[i] + in[i] * turn[i + 1]);
  }
  for (size_t i = turn.size(); i < size; ++i) out[i] = scale * in[i];
}

bool shifted(const Slot& slot) { return slot.sequence->window().shifted(slot.position); }

// Consecutive queries of one key head. Query i is member i % group of the group, in slot i / group.
struct Run {
  int first, count;
};

// Queries share a tile if they read the same pages in the same way.
std::vector<Run> tile_runs(std::span<const Slot> slots, int group) {
  std::vector<Run> runs;
  for (int i = 0; i < std::ssize(slots) * group; ++i) {
    const auto joins = [&](const Run& run) {
      const Slot &leader = slots[run.first / group], &slot = slots[i / group];
      return run.count < kMaxQueries && slot.sequence == leader.sequence && shifted(slot) == shifted(leader);
    };
    if (runs.empty() || !joins(runs.back())) runs.push_back({i, 0});
    ++runs.back().count;
  }
  return runs;
}

}  // namespace

size_t CpuBackend::page_bytes(const Attention& attention) const {
  return attention.kv_heads * head_bytes(attention);
}

void CpuBackend::store(const Attention& a, std::span<const Slot> slots, Rows keys, Rows values) {
  const size_t key_size = a.key_size, value_size = a.value_size;
  pool_.run(a.kv_heads, [&](int head, int thread) {
    auto* key = scratch_[thread].floats.get<float>(2 * padded(a.key_size) + padded(a.value_size));
    float* value = key + padded(a.key_size);
    auto* halves = reinterpret_cast<uint8_t*>(value + padded(a.value_size));
    std::fill(key, value + padded(a.value_size), 0.0F);
    for (int token = 0; const Slot& slot : slots) {
      uint8_t* page = slot.sequence->pages()[slot.position / kPageTokens] + head_offset(a, head);
      const size_t place = slot.position % kPageTokens;
      rotate(key, keys[token] + head * key_size, key_size, slot.turn, 1);
      kernels_.to_halves(halves, key, static_cast<int>(padded(a.key_size)));
      for (size_t i = 0; i < key_size; ++i)
        std::memcpy(page + 2 * (i * kPageTokens + place), halves + 2 * i, 2);
      std::copy_n(values[token++] + head * value_size, value_size, value);
      kernels_.to_halves(page + key_bytes(a) + 2 * place * padded(a.value_size), value,
                         static_cast<int>(padded(a.value_size)));
    }
  });
}

void CpuBackend::attend(Rows out, const Attention& a, std::span<const Slot> slots, Rows queries) {
  const int group = a.heads / a.kv_heads;
  const size_t key_size = a.key_size, value_size = a.value_size, stride = padded(a.value_size);
  const std::vector<Run> runs = tile_runs(slots, group);
  const auto tiles = static_cast<int>(runs.size());

  pool_.run(a.kv_heads * tiles, [&](int item, int thread) {
    const int kv_head = item / tiles;
    const Run run = runs[item % tiles];
    const auto token = [&](int r) { return (run.first + r) / group; };
    const auto head = [&](int r) { return kv_head * group + (run.first + r) % group; };
    const Slot& leader = slots[token(0)];
    const Window window = leader.sequence->window();

    auto* sums = scratch_[thread].floats.get<float>(kMaxQueries * (stride + key_size));
    float* q = sums + kMaxQueries * stride;
    std::fill_n(sums, run.count * stride, 0.0F);
    std::array<Query, kMaxQueries> states{};
    for (Query& state : states) state.max = -std::numeric_limits<float>::infinity();

    const auto pass = [&](bool prefix) {
      for (int r = 0; r < run.count; ++r) {
        const Slot& slot = slots[token(r)];
        rotate(q + r * key_size, queries[token(r)] + head(r) * key_size, key_size,
               prefix ? slot.prefix_turn : slot.turn, a.scale);
        states[r].first = prefix ? 0 : window.start(slot.position);
        states[r].end = prefix ? window.keep : slot.position + 1;
      }
      kernels_.attend({run.count, states.data(), q, sums, a.key_size, static_cast<int>(stride),
                       leader.sequence->pages(), head_offset(a, kv_head)});
    };
    if (shifted(leader) && window.keep > 0) pass(true);
    pass(false);

    for (int r = 0; r < run.count; ++r) {
      float* to = out[token(r)] + head(r) * value_size;
      const float inverse = 1 / states[r].sum;
      for (size_t i = 0; i < value_size; ++i) to[i] = sums[r * stride + i] * inverse;
    }
  });
}

}  // namespace llamacore
