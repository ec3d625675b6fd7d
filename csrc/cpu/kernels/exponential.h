// The functions that attention shares with the activations.
#pragma once

#include "cpu/kernels/entry_points.h"

namespace llamacore {
namespace {

// e^x for x up to 0, within 2 ulp. Exactly 1 at 0, exactly 0 below -87, and NaN for NaN.
LLAMACORE_INLINE F32 exp_negative(F32 x) {
  const F32 shifted = fma(x, splat(0x1.715476p0F), splat(0x1.8p23F));  // n = round(x / ln 2), in the low bits
  const F32 n = shifted - 0x1.8p23F;
  const F32 r = fma(n, splat(-0x1.7f7d1cp-20F), fma(n, splat(-0x1.62e4p-1F), x));
  F32 series = splat(1.0F / 5040);
  series = fma(series, r, splat(1.0F / 720));
  series = fma(series, r, splat(1.0F / 120));
  series = fma(series, r, splat(1.0F / 24));
  series = fma(series, r, splat(1.0F / 6));
  series = fma(series, r, splat(0.5F));
  series = fma(series, r, splat(1.0F));
  series = fma(series, r, splat(1.0F));
  return x < -87.0F ? F32{} : series * as<F32>((as<U32>(shifted) + 127) << 23);
}

LLAMACORE_INLINE F32 minus_size(F32 x) { return as<F32>(as<U32>(x) | 0x80000000U); }

// limit tanh(x / limit)
LLAMACORE_INLINE F32 soft_cap(F32 x, float limit) {
  const F32 e = exp_negative(minus_size(x) * (2 / limit));
  const F32 size = (1.0F - e) / (1.0F + e) * limit;
  return x < 0.0F ? -size : size;
}

}  // namespace
}  // namespace llamacore
