// The primitives on AVX-512 without VNNI.
#pragma once

#include "cpu/kernel_set.h"

namespace llamacore {
constexpr int kLanes = 16;
constexpr Dots kDots = Dots::kPairs;
}  // namespace llamacore

#include "cpu/isa/zmm.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE U32 dot4(U32 sums, U32 codes, U32 x) {
  sums = as<U32>(_mm512_add_epi16(raw(sums), _mm512_maddubs_epi16(raw(codes), raw(x))));
  asm("" : "+v"(sums));  // or the compiler reorders the additions, and runs out of registers
  return sums;
}

LLAMACORE_INLINE U32 signed_products(U32 codes, U32 x) {
  const __m512i turned = _mm512_mask_sub_epi8(raw(x), _mm512_movepi8_mask(raw(codes)), __m512i{}, raw(x));
  return as<U32>(_mm512_maddubs_epi16(_mm512_abs_epi8(raw(codes)), turned));
}

LLAMACORE_INLINE U32 dot2(U32 sums, U32 a, U32 b) {
  sums += as<U32>(_mm512_madd_epi16(raw(a), raw(b)));
  asm("" : "+v"(sums));
  return sums;
}

}  // namespace
}  // namespace llamacore
