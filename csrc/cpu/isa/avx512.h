// The primitives on AVX-512 with VNNI.
#pragma once

#include "cpu/kernel_set.h"

namespace llamacore {
constexpr int kLanes = 16;
constexpr Dots kDots = Dots::kQuads;
}  // namespace llamacore

#include "cpu/isa/zmm.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE U32 dot4(U32 sums, U32 codes, U32 x) {
  return as<U32>(_mm512_dpbusd_epi32(raw(sums), raw(codes), raw(x)));
}

LLAMACORE_INLINE U32 dot2(U32 sums, U32 a, U32 b) {
  return as<U32>(_mm512_dpwssd_epi32(raw(sums), raw(a), raw(b)));
}

}  // namespace
}  // namespace llamacore
