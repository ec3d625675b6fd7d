// The recurrent layers. The columns of a head's matrix S never meet, so a strip of them stays in the
// first-level cache for all of a pass's tokens.
#include "cpu/kernels/entry_points.h"

namespace llamacore {
namespace {

constexpr int kVectors = kStrip / kLanes;
constexpr int kChains = kVectors > 4 ? 1 : 2;  // of rows, for sums that do not wait for each other

template <class Strip>
const float* first_state(const Strip& strip) {
  if (strip.before != nullptr) return strip.before;
  return static_cast<float*>(__builtin_memset(strip.after, 0, sizeof(float) * kStrip * strip.size));
}

// One token's numbers for a strip's columns. The last strip of a head may have fewer, and is padded with
// zeros.
struct Columns {
  LLAMACORE_INLINE static Columns read(const float* from, int count) {
    if (count == kStrip) return load<Columns>(from);
    Columns padded{};
    __builtin_memcpy(&padded, from, sizeof(float) * count);
    return padded;
  }
  LLAMACORE_INLINE void write(float* to, int count) const {
    if (count == kStrip) return store(to, *this);
    const Columns copy = *this;
    __builtin_memcpy(to, &copy, sizeof(float) * count);
  }

  F32 of[kVectors];
};

LLAMACORE_INLINE F32 joined(const F32 (&chains)[kChains][kVectors], int n) {
  return kChains == 1 ? chains[0][n] : chains[0][n] + chains[kChains - 1][n];
}

// S = decay S + k changeᵀ. Returns Sᵀq. The number of rows is even.
LLAMACORE_INLINE Columns advance(float* after, const float* state, int rows, F32 decay, const float* k,
                                 const Columns& change, const float* q) {
  // A pass's first token finds both states in memory, and asks for the strips that follow them.
  const size_t ahead = state != after ? sizeof(float) * kStrip * rows : 0;
  F32 sums[kChains][kVectors] = {};
  for (int i = 0; i < rows; i += kChains) {
    LLAMACORE_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const F32 key = splat(k[i + chain]), query = splat(q[i + chain]);
      LLAMACORE_UNROLL
      for (int n = 0; n < kVectors; ++n) {
        const int at = (i + chain) * kStrip + n * kLanes;
        const F32 next = fma(change.of[n], key, load<F32>(state + at) * decay);
        if (n * kLanes % 16 == 0) prefetch_at(state + at, ahead), prefetch_at(after + at, ahead);
        store(after + at, next);
        sums[chain][n] = fma(next, query, sums[chain][n]);
      }
    }
  }
  Columns out{};
  LLAMACORE_UNROLL
  for (int n = 0; n < kVectors; ++n) out.of[n] = joined(sums, n);
  return out;
}

}  // namespace

void LLAMACORE_FLOAT_ISA::convolve(float* __restrict out, const Taps& taps) {
  const size_t channels = taps.channels;
  const auto sum = [&]<class T>(size_t i, T total) {
    for (int tap = 0; tap < taps.count; ++tap) {
      if (taps.inputs[tap] != nullptr)
        total += load<T>(taps.inputs[tap] + i) * load<T>(taps.filter + tap * channels + i);
    }
    store(out + i, taps.bias != nullptr ? total + load<T>(taps.bias + i) : total);
  };
  size_t i = 0;
  for (; i + kLanes <= channels; i += kLanes) sum(i, F32{});
  for (; i < channels; ++i) sum(i, 0.0F);
}

// S = decay S + b (step x)ᵀ, and out = Sᵀc + skip x.
void LLAMACORE_FLOAT_ISA::scan(const ScanStrip& strip) {
  const float* state = first_state(strip);
  for (size_t t = 0; t < static_cast<size_t>(strip.tokens); ++t, state = strip.after) {
    const Columns x = Columns::read(strip.x + t * strip.stride, strip.columns);
    Columns change{};
    LLAMACORE_UNROLL
    for (int n = 0; n < kVectors; ++n) change.of[n] = x.of[n] * strip.step[t * strip.heads];
    Columns y = advance(strip.after, state, strip.size, splat(strip.decay[t * strip.heads]),
                        strip.b + t * strip.stride, change, strip.c + t * strip.stride);
    LLAMACORE_UNROLL
    for (int n = 0; n < kVectors; ++n) y.of[n] += x.of[n] * strip.skip;
    y.write(strip.out + t * strip.out_stride, strip.columns);
  }
}

// S = decay S + k (beta (v - decay Sᵀk))ᵀ, and out = Sᵀq.
void LLAMACORE_FLOAT_ISA::delta_rule(const DeltaStrip& strip) {
  const float* state = first_state(strip);
  for (size_t t = 0; t < static_cast<size_t>(strip.tokens); ++t, state = strip.after) {
    const float *q = strip.q + t * strip.stride, *k = strip.k + t * strip.stride;
    const F32 decay = splat(strip.decay[t * strip.heads]);
    F32 recalled[kChains][kVectors] = {};
    for (int i = 0; i < strip.size; i += kChains) {
      LLAMACORE_UNROLL
      for (int n = 0; n < kChains * kVectors; ++n) {
        F32& sum = recalled[n / kVectors][n % kVectors];
        sum = fma(load<F32>(state + i * kStrip + n * kLanes), splat(k[i + n / kVectors]), sum);
      }
    }
    Columns delta = Columns::read(strip.v + t * strip.stride, strip.columns);
    LLAMACORE_UNROLL
    for (int n = 0; n < kVectors; ++n)
      delta.of[n] = (delta.of[n] - decay * joined(recalled, n)) * strip.beta[t * strip.heads];
    advance(strip.after, state, strip.size, decay, k, delta, q)
        .write(strip.out + t * strip.heads * strip.size, strip.columns);
  }
}

}  // namespace llamacore
