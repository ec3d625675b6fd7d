// What AMX's two ways to multiply (amx_flat.h and amx_nested.h) have in common.
#pragma once

#include "cpu/isa/tmm.h"
#include "cpu/kernels/quant_matmul.h"

namespace llamacore {
namespace {

constexpr int kSlabColumns = 256;

// Hides where a pointer comes from, or the compiler keeps one for each token, and runs out of registers.
template <class T>
LLAMACORE_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// One token's slab of the input, which is [slab][token] of these. Its count of lines is odd, so that a tile's
// rows fall into different sets of the cache.
template <class S, int Lines>
struct TileInput {
  static constexpr int kBlocks = kSlabColumns / S::kColumns;

  struct Scales {
    uint32_t sums[greater(S::kMinPairs, 1)];
    float scale;
  };

  U32 lines[Lines];
  Scales scales[kBlocks];
};

// The totals of two panels, and the tokens that are to be added to them. A tile may read past the last one.
template <class Input>
struct SlabWork {
  Totals* out[kSlabPanels];
  const Input* x;
  int tokens, blocks;
  // For these panels' next slab, and for a share of the input's.
  Prefetcher next_weights[kSlabPanels], next_input;

  LLAMACORE_INLINE void prefetch() {
    for (Prefetcher& each : next_weights) each.advance<Cache::kSecond>();
    next_input.advance<Cache::kSecond>();
  }
};

}  // namespace
}  // namespace llamacore
