// AMX's instructions. They are assembly, since GCC 12's intrinsics do not say that they touch memory.
//
// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
#pragma once

#include "cpu/kernels/entry_points.h"

namespace llamacore {
namespace {

constexpr int kLine = 64;  // the bytes of a tile's row, at most

template <int Tile>
LLAMACORE_INLINE void load_tmm(const void* rows, size_t stride = kLine) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(Tile) : "memory");
}
// For rows that should not push others out of the first-level cache.
template <int Tile>
LLAMACORE_INLINE void stream_tmm(const void* rows, size_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
LLAMACORE_INLINE void store_tmm(void* rows) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(size_t{kLine}), "i"(Tile) : "memory");
}
template <int Tile>
LLAMACORE_INLINE void zero_tmm() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}
// `kind` is bf16ps, or b, then s or u for the inputs' bytes and for the weights', and d.
#define LLAMACORE_TILE_DOTS(kind, sums, inputs, weights) \
  asm volatile("tdp" #kind " %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(inputs), "i"(weights))

// Shapes the tiles for a scope. Other libraries set a thread's tiles up only once, so they get theirs back.
class TileShapes {
 public:
  TileShapes(int tokens, int input_bytes) {
    asm volatile("sttilecfg %0" : "=m"(before_));
    Config config{1, {}, {}, {}};
    for (int tile = 0; tile < 8; ++tile) {
      config.bytes[tile] = static_cast<uint16_t>(tile / 2 == 2 ? input_bytes : kLine);
      config.rows[tile] = static_cast<uint8_t>(tile >= 6 ? input_bytes / 4 : tokens);
    }
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  ~TileShapes() { asm volatile("ldtilecfg %0" ::"m"(before_)); }
  TileShapes(const TileShapes&) = delete;
  TileShapes& operator=(const TileShapes&) = delete;

 private:
  struct alignas(kLine) Config {
    uint8_t palette, unused[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } before_{};
};

}  // namespace
}  // namespace llamacore
