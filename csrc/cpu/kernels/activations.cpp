// The functions in model/activation.h. Each number's result is the same wherever in a row it stands.
#include "cpu/kernels/exponential.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE F32 within(F32 x, float limit) { return lesser(splat(limit), greater(splat(-limit), x)); }

// x sigmoid(z)
LLAMACORE_INLINE F32 times_sigmoid(F32 x, F32 z) {
  const F32 e = exp_negative(minus_size(z));
  return (z < 0.0F ? x * e : x) / (1.0F + e);
}

// With formula 7.1.26 of Abramowitz and Stegun, whose erf is within 1.5e-7.
LLAMACORE_INLINE F32 exact_gelu(F32 x) {
  const F32 t = 1.0F / fma(minus_size(x), splat(-0.3275911F * 0.70710678F), splat(1.0F));
  F32 series = fma(t, splat(1.061405429F), splat(-1.453152027F));
  series = fma(t, series, splat(1.421413741F));
  series = fma(t, series, splat(-0.284496736F));
  series = fma(t, series, splat(0.254829592F));
  const F32 tail = 0.5F * t * series * exp_negative(-0.5F * x * x);
  return x * (x < 0.0F ? tail : 1.0F - tail);
}

// out = f(in, factor), where a missing factor is all `neutral`.
template <class Function>
LLAMACORE_INLINE void for_vectors(float* out, const float* in, const float* factor, int count,
                                  const Function& f, float neutral = 1) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(out + i, f(load<F32>(in + i), factor != nullptr ? load<F32>(factor + i) : splat(neutral)));
  if (i == count) return;
  const size_t bytes = sizeof(float) * (count - i);
  F32 x{}, y = splat(neutral);
  __builtin_memcpy(&x, in + i, bytes);
  if (factor != nullptr) __builtin_memcpy(&y, factor + i, bytes);
  x = f(x, y);
  __builtin_memcpy(out + i, &x, bytes);
}

}  // namespace

void LLAMACORE_FLOAT_ISA::activate(float* out, const float* in, const float* factor, Activation activation,
                                   int count) {
  const float c = activation.c;
  const auto each = [&](const auto& f) {
    for_vectors(out, in, factor, count, [&](F32 x, F32 y) { return f(x) * y; });
  };
  switch (activation.kind) {
    case Activation::kScale:
      return each([=](F32 x) { return x * c; });
    case Activation::kClamp:
      return each([=](F32 x) { return within(x, c); });
    case Activation::kCap:
      return each([=](F32 x) { return soft_cap(x, c); });
    case Activation::kSigmoid:
      return each([](F32 x) { return times_sigmoid(splat(1.0F), x); });
    case Activation::kSilu:
      return each([](F32 x) { return times_sigmoid(x, x); });
    case Activation::kGelu:  // 1 + tanh z is 2 sigmoid(2 z)
      return each(
          [](F32 x) { return times_sigmoid(x, x * fma(x * x, splat(0.071354816F), splat(1.5957691F))); });
    case Activation::kExactGelu:
      return each([](F32 x) { return exact_gelu(x); });
    case Activation::kReluSquared:
      return each([](F32 x) { return x < 0.0F ? F32{} : x * x; });
    case Activation::kClampedSilu:
      return for_vectors(
          out, in, factor, count,
          [=](F32 x, F32 y) {
            x = lesser(splat(c), x);
            return times_sigmoid(x, x * 1.702F) * (within(y, c) + 1.0F);
          },
          0);
  }
}

}  // namespace llamacore
