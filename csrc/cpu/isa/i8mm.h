// The primitives on NEON with int8 matrix products, as in Apple's M2 and the Neoverse V1 and N2. The bits are
// those of dotprod.h.
#pragma once

#include "cpu/kernel_set.h"

namespace llamacore {
constexpr int kLanes = 4;
constexpr Dots kDots = Dots::kSquares;
}  // namespace llamacore

#include "cpu/isa/sdot.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE U32 low_halves(U32 a, U32 b) {
  return as<U32>(vzip1q_u64(as<uint64x2_t>(a), as<uint64x2_t>(b)));
}
LLAMACORE_INLINE U32 high_halves(U32 a, U32 b) {
  return as<U32>(vzip2q_u64(as<uint64x2_t>(a), as<uint64x2_t>(b)));
}

// Two groups of four rows become eight columns of rows 0 and 1, and of rows 2 and 3.
template <int Groups, int Vectors>
LLAMACORE_INLINE void to_squares(U32 (&codes)[Groups][Vectors]) {
  for (int g = 0; g < Groups; g += 2) {
    for (int v = 0; v < Vectors; ++v) {
      const U32 first = codes[g][v], second = codes[g + 1][v];
      codes[g][v] = vzip1q_u32(first, second), codes[g + 1][v] = vzip2q_u32(first, second);
    }
  }
}

// `add_groups` from `start`, on codes that went through `to_squares`. An instruction multiplies two tokens by
// two rows.
template <int Groups, int Tokens, int Vectors>
LLAMACORE_INLINE void sum_squares(U32 (&sums)[Tokens][Vectors], const volatile U32& start, const auto& codes,
                                  const auto& inputs) {
  constexpr int kPairs = (Tokens + 1) / 2;
  const auto second = [](int pair) { return lesser(2 * pair + 1, Tokens - 1); };
  I32 squares[kPairs][2 * Vectors];
  LLAMACORE_UNROLL
  for (int i = 0; i < kPairs * 2 * Vectors; ++i)
    squares[i / (2 * Vectors)][i % (2 * Vectors)] = as<I32, U32>(start);
  LLAMACORE_UNROLL
  for (int g = 0; g < Groups; g += 2) {
    int8x16_t x[kPairs];
    LLAMACORE_UNROLL
    for (int pair = 0; pair < kPairs; ++pair)
      x[pair] = vcombine_s8(load<int8x8_t>(inputs(2 * pair) + g), load<int8x8_t>(inputs(second(pair)) + g));
    LLAMACORE_UNROLL
    for (int rows = 0; rows < 2 * Vectors; ++rows) {
      const int8x16_t w = signed_bytes(codes(g + rows % 2, rows / 2));
      LLAMACORE_UNROLL
      for (int pair = 0; pair < kPairs; ++pair)
        squares[pair][rows] = vmmlaq_s32(squares[pair][rows], x[pair], w);
    }
  }
  LLAMACORE_UNROLL
  for (int i = 0; i < Tokens * Vectors; ++i) {
    const int t = i / Vectors, v = i % Vectors;
    const U32 low = as<U32>(squares[t / 2][2 * v]), high = as<U32>(squares[t / 2][2 * v + 1]);
    sums[t][v] = t % 2 == 0 ? low_halves(low, high) : high_halves(low, high);
  }
}

}  // namespace
}  // namespace llamacore
