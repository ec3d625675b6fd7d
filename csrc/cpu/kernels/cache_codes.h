// Reading the KV cache's number formats. kernel_set.h gives their layout.
#pragma once

#include "cpu/kernels/float_tile.h"

namespace llamacore {
namespace {

struct Int8 {
  static constexpr int kBits = 8;
  LLAMACORE_INLINE static F32 read(const uint8_t* row, int lane) { return to_floats(load_bytes(row + lane)); }
};

struct Int4 {
  static constexpr int kBits = 4;
  LLAMACORE_INLINE static F32 read(const uint8_t* row, int lane) {
    const U32 pairs = load_bytes(row + lane % 16);
    return to_floats(as<U32>(lane < 16 ? as<I32>(pairs << 28) >> 28 : as<I32>(pairs) >> 4));
  }
};

template <class Body>
LLAMACORE_INLINE void with_codes(CacheType type, const Body& body) {
  if (type == CacheType::kF16) return body(Float16());
  if (type == CacheType::kQ8_0) return body(Int8());
  body(Int4());
}

template <class Codes>
struct Square {
  static constexpr bool kScaled = Codes::kBits < 16;
  static constexpr size_t kRowBytes = kCacheBlock * Codes::kBits / 8;
  static constexpr size_t kScaleBytes = kScaled ? 2 * kPageTokens : 0;
  static constexpr size_t kBytes = kScaleBytes + kPageTokens * kRowBytes;

  LLAMACORE_INLINE static F32 scales(const uint8_t* square, int position) {
    return load_halves(square + 2 * position);
  }
  LLAMACORE_INLINE static const uint8_t* row(const uint8_t* square, int index) {
    return square + kScaleBytes + index * kRowBytes;
  }
};

}  // namespace
}  // namespace llamacore
