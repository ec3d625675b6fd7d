// The primitives on AVX2 with FMA and F16C.
#pragma once

#include "cpu/kernel_set.h"

namespace llamacore {
constexpr int kLanes = 8;
constexpr Dots kDots = Dots::kPairs;
}  // namespace llamacore

#include "cpu/isa/ymm.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE U32 dot4(U32 sums, U32 codes, U32 x) {
  sums = as<U32>(_mm256_add_epi16(raw(sums), _mm256_maddubs_epi16(raw(codes), raw(x))));
  asm("" : "+x"(sums));  // or the compiler reorders the additions, and runs out of registers
  return sums;
}

LLAMACORE_INLINE U32 signed_products(U32 codes, U32 x) {
  return as<U32>(_mm256_maddubs_epi16(_mm256_abs_epi8(raw(codes)), _mm256_sign_epi8(raw(x), raw(codes))));
}

LLAMACORE_INLINE U32 dot2(U32 sums, U32 a, U32 b) {
  sums += as<U32>(_mm256_madd_epi16(raw(a), raw(b)));
  asm("" : "+x"(sums));
  return sums;
}

}  // namespace
}  // namespace llamacore
