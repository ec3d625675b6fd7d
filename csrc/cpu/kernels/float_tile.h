// The register tile of a float matmul, which attention uses too.
#pragma once

#include "cpu/kernels/entry_points.h"

namespace llamacore {
namespace {

struct Float32 {
  static constexpr int kBits = 32;
  LLAMACORE_INLINE static F32 read(const uint8_t* row, int lane) { return load<F32>(row + 4 * lane); }
};
struct Float16 {
  static constexpr int kBits = 16;
  LLAMACORE_INLINE static F32 read(const uint8_t* row, int lane) { return load_halves(row + 2 * lane); }
};
struct BFloat16 {
  static constexpr int kBits = 16;
  LLAMACORE_INLINE static F32 read(const uint8_t* row, int lane) { return load_bfloats(row + 2 * lane); }
};

// sums[r] += a[r][k] * b[k][lane...], for k below `count`. `ahead`, unless 0, is how far past b[k] to
// prefetch.
template <class Float, int Rows, int Vectors>
LLAMACORE_INLINE void add_products(F32 (&sums)[Rows][Vectors], const float* a, size_t a_stride,
                                   const uint8_t* b, int lane, size_t b_bytes, int count, size_t ahead) {
  // The passes over other lanes each ask for their own share, so that the memory never rests.
  constexpr size_t kShare = Vectors * kLanes * Float::kBits / 8;
  const uint8_t* asked = b + count * (lane * Float::kBits / 8);
#pragma GCC unroll 2
  for (int k = 0; k < count; ++k, b += b_bytes, asked += kShare) {
    if (ahead != 0 && (kShare >= 64 || k % 2 == 0)) prefetch_at(asked, ahead);
    F32 column[Vectors];
    LLAMACORE_UNROLL
    for (int v = 0; v < Vectors; ++v) column[v] = Float::read(b, lane + v * kLanes);
    LLAMACORE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const F32 factor = splat(a[r * a_stride + k]);
      LLAMACORE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(column[v], factor, sums[r][v]);
    }
  }
}

template <int Rows, int Vectors>
LLAMACORE_INLINE void load_tile(F32 (&sums)[Rows][Vectors], const float* from, size_t stride) {
  LLAMACORE_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i)
    sums[i / Vectors][i % Vectors] = load<F32>(from + i / Vectors * stride + i % Vectors * kLanes);
}

template <int Rows, int Vectors>
LLAMACORE_INLINE void store_tile(float* to, size_t stride, const F32 (&sums)[Rows][Vectors]) {
  LLAMACORE_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i)
    store(to + i / Vectors * stride + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
}

}  // namespace
}  // namespace llamacore
