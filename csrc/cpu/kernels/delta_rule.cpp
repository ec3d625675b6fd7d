// The gated delta rule: S = decay S + k (beta (v - decay Sᵀk))ᵀ, and out = Sᵀq.
//
// Columns of S never meet, so a strip of them stays in the first-level cache for all of a pass's tokens.
#include "cpu/kernels/entry_points.h"

namespace llamacore {

void LLAMACORE_FLOAT_ISA::delta_rule(const DeltaStrip& strip) {
  constexpr int kVectors = kStrip / kLanes;
  constexpr int kChains = kVectors > 4 ? 1 : 2;  // of rows, for sums that do not wait for each other
  if (strip.before == nullptr) __builtin_memset(strip.after, 0, sizeof(float) * kStrip * strip.size);
  const float* state = strip.before != nullptr ? strip.before : strip.after;

  for (size_t t = 0; t < static_cast<size_t>(strip.tokens); ++t, state = strip.after) {
    const float *q = strip.q + t * strip.stride, *k = strip.k + t * strip.stride;
    const F32 decay = splat(strip.decay[t * strip.heads]);
    F32 recalled[kChains][kVectors] = {}, out[kChains][kVectors] = {}, delta[kVectors] = {};
    for (int i = 0; i < strip.size; i += kChains) {
      LLAMACORE_UNROLL
      for (int n = 0; n < kChains * kVectors; ++n) {
        F32& sum = recalled[n / kVectors][n % kVectors];
        sum = fma(load<F32>(state + i * kStrip + n * kLanes), splat(k[i + n / kVectors]), sum);
      }
    }
    alignas(F32) float edge[kStrip] = {};
    const float* v = strip.v + t * strip.stride;
    if (strip.columns < kStrip)
      v = static_cast<float*>(__builtin_memcpy(edge, v, sizeof(float) * strip.columns));
    LLAMACORE_UNROLL
    for (int n = 0; n < kVectors; ++n) {
      const F32 sum = kChains == 1 ? recalled[0][n] : recalled[0][n] + recalled[kChains - 1][n];
      delta[n] = (load<F32>(v + n * kLanes) - decay * sum) * strip.beta[t * strip.heads];
    }
    float* after = strip.after;
    for (int i = 0; i < strip.size; i += kChains) {
      LLAMACORE_UNROLL
      for (int n = 0; n < kChains * kVectors; ++n) {
        const int chain = n / kVectors, at = i * kStrip + n * kLanes;
        const F32 next = fma(delta[n % kVectors], splat(k[i + chain]), load<F32>(state + at) * decay);
        store(after + at, next);
        out[chain][n % kVectors] = fma(next, splat(q[i + chain]), out[chain][n % kVectors]);
      }
    }
    float* to = strip.out + t * strip.heads * strip.size;
    LLAMACORE_UNROLL
    for (int n = 0; n < kVectors; ++n)
      store((strip.columns < kStrip ? edge : to) + n * kLanes,
            kChains == 1 ? out[0][n] : out[0][n] + out[kChains - 1][n]);
    if (strip.columns < kStrip) __builtin_memcpy(to, edge, sizeof(float) * strip.columns);
  }
}

}  // namespace llamacore
