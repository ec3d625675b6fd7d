// Plain declarations only: the per-instruction-set kernels include this file.
#pragma once

#include <cstdint>

namespace llamacore {

// A cache page holds this many consecutive positions of one sequence, for every layer.
constexpr int kPageTokens = 32;

// A head's key or value is padded to whole blocks of this many numbers. A quantized block has one scale.
constexpr int kCacheBlock = 32;

// Each type's number is the bits of one code.
enum class CacheType : uint8_t { kF16 = 16, kQ8_0 = 8, kQ4_0 = 4 };

struct CacheTypes {
  CacheType keys, values;
};

}  // namespace llamacore
