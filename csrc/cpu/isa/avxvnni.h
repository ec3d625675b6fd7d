// The primitives on AVX2 with AVX-VNNI.
#pragma once

#include "cpu/kernel_set.h"

namespace llamacore {
constexpr int kLanes = 8;
constexpr Dots kDots = Dots::kQuads;
}  // namespace llamacore

#include "cpu/isa/ymm.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE U32 dot4(U32 sums, U32 codes, U32 x) {
  return as<U32>(_mm256_dpbusd_avx_epi32(raw(sums), raw(codes), raw(x)));
}

LLAMACORE_INLINE U32 dot2(U32 sums, U32 a, U32 b) {
  return as<U32>(_mm256_dpwssd_avx_epi32(raw(sums), raw(a), raw(b)));
}

}  // namespace
}  // namespace llamacore
