// The primitives on NEON alone, as in a Cortex-A53 or A72.
#pragma once

#include "cpu/kernel_set.h"

namespace llamacore {
constexpr int kLanes = 4;
constexpr Dots kDots = Dots::kPairs;
}  // namespace llamacore

#include "cpu/isa/arm.h"

namespace llamacore {
namespace {

// Two multiply-adds. A tile shares the widening of the codes among its tokens, and of `x` among its rows.
LLAMACORE_INLINE U32 dot4(U32 sums, U32 codes, U32 x) {
  uint16x8_t out = vmlaq_u16(as<U16>(sums), as<U16>(codes) & 255, as<U16>(even_bytes(x)));
  out = vmlaq_u16(out, as<U16>(codes) >> 8, as<U16>(odd_bytes(x)));
  asm("" : "+w"(out));  // or the compiler reorders the additions, and runs out of registers
  return as<U32>(out);
}

LLAMACORE_INLINE U32 signed_products(U32 codes, U32 x) {
  const int8x16_t a = signed_bytes(codes), b = signed_bytes(x);
  return as<U32>(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

}  // namespace
}  // namespace llamacore
