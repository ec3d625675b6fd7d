// Activations, quantized token by token to suit a layout.
#pragma once

#include "cpu/kernels/layouts.h"

namespace llamacore {
namespace {

// With one scale for 256 inputs, a few large ones would make the rest coarse. So each span of them has a
// step of 1, 2, 4 or 8 times the scale, which is a shift of the weights' own integer scale. More would not
// leave the sums for the minimums in int16.
constexpr int kSpan = 32, kMostShift = 3;

// Whether a block's inputs are so small that no weights can take a run's sum out of an int16, as is usual.
// The seeds are those of whole runs.
template <class S>
struct Mildness {};
template <class S>
  requires(S::kReach > 0)
struct Mildness<S> {
  uint32_t holds, seeds[S::kSeeded ? S::kRuns : 1];
};

template <class S>
struct InputBlock {
  uint32_t groups[S::kGroups];
  // What each part's sums start from: -kZero times the sum of their inputs. They may wrap on the way.
  uint32_t seeds[S::kSeeded ? S::kParts : 1];
  // For the minimums: the sums of the sub-blocks as pairs of int16, or the whole block's as a float.
  // With kSignedDots, each sub-block's follows once more, as a float.
  uint32_t sums[greater(S::kMinPairs * (kSignedDots ? 3 : 1), 1)];
  uint32_t shifts[S::kNested ? S::kColumns / kSpan : 1];
  float scale;
  [[no_unique_address]] Mildness<S> mild;
};

struct HalfSums {
  int low, high;  // of bytes 0 and 1, and of bytes 2 and 3, of each word
};

template <int Bytes>
LLAMACORE_INLINE HalfSums half_sums(const uint8_t* bytes) {
  uint64_t sums = 0;
  for (int i = 0; i < Bytes; i += 8) {
    const uint64_t biased = load<uint64_t>(bytes + i) ^ 0x8080808080808080;
    sums += (biased & 0x00FF00FF00FF00FF) + (biased >> 8 & 0x00FF00FF00FF00FF);
  }
  sums += sums >> 32;
  return {static_cast<int>(sums & 0xFFFF) - 64 * Bytes, static_cast<int>(sums >> 16 & 0xFFFF) - 64 * Bytes};
}

template <int Bytes>
LLAMACORE_INLINE int sum_bytes(const uint8_t* bytes) {
  const HalfSums sums = half_sums<Bytes>(bytes);
  return sums.low + sums.high;
}

LLAMACORE_INLINE uint32_t int16_pair(int low, int high) {
  return (static_cast<uint32_t>(low) & 0xFFFF) | static_cast<uint32_t>(high) << 16;
}

template <class S>
LLAMACORE_INLINE Mildness<S> mildness_of(const uint8_t* bytes, int zero) {
  using I8 = int8_t __attribute__((vector_size(sizeof(U8))));
  I8 all_sizes[S::kColumns / sizeof(I8)];
  for (size_t v = 0; v < S::kColumns / sizeof(I8); ++v)
    all_sizes[v] = greater(load<I8>(bytes + v * sizeof(I8)), -load<I8>(bytes + v * sizeof(I8)));
  Mildness<S> out{};
  int most = 0;
  for (int run = 0; run < S::kRuns; ++run) {
    const int sum = sum_bytes<S::kRun>(bytes + run * S::kRun);
    const int sizes = sum_bytes<S::kRun>(reinterpret_cast<const uint8_t*>(all_sizes) + run * S::kRun);
    // Without a zero point, the worst weights pick out the inputs of one sign.
    most = greater(most, S::kSeeded ? sizes : (sizes + __builtin_abs(sum)) / 2);
    if constexpr (S::kSeeded) out.seeds[run] = -zero * sum;
  }
  out.holds = most * S::kReach <= INT16_MAX;
  return out;
}

template <class S>
LLAMACORE_INLINE void quantize_block(InputBlock<S>& out, const float* x, int zero) {
  constexpr int kSpans = S::kColumns / kSpan;
  I32 in_span[kSpans] = {}, in_block{};  // compared as integers, so that a NaN wins and reaches the output
  for (int span = 0; span < kSpans; ++span) {
    for (int i = 0; i < kSpan; i += kLanes)
      in_span[span] = greater(in_span[span], load<I32>(x + span * kSpan + i) & 0x7FFFFFFF);
    in_block = greater(in_block, in_span[span]);
  }
  const int largest = max_lanes(in_block)[0];
  out.scale = as<float>(largest) / (S::kWide ? 127 * 256 : S::kNested ? 127 << kMostShift : 127);
  const float inverse = out.scale >= __FLT_MIN__ ? 1 / out.scale : 0;

  if constexpr (S::kWide) {
    using Fours = uint64_t __attribute__((vector_size(2 * kLanes)));
    for (int i = 0; i < S::kColumns; i += kLanes) {
      Fours fours;  // of int16, from the low bits of the mantissas
      store_low<2>(reinterpret_cast<uint8_t*>(&fours), as<U32>(load<F32>(x + i) * inverse + 0x1.8p23F));
      const Fours swapped = (fours ^ fours >> 16) & 0xFFFF0000;  // the middle two change places
      store(out.groups + i / 2, fours ^ swapped ^ swapped << 16);
    }
    return;
  }
  auto* bytes = reinterpret_cast<uint8_t*>(out.groups);
  for (int span = 0; span < kSpans; ++span) {
    float factor = inverse;
    if constexpr (S::kNested) {
      const int halvings = lesser((largest - max_lanes(in_span[span])[0]) >> 23, kMostShift);
      out.shifts[span] = kMostShift - halvings;
      factor *= as<float>((127 - out.shifts[span]) << 23);
    }
    F32 scaled[kSpan / kLanes];
    for (int v = 0; v < kSpan / kLanes; ++v) scaled[v] = load<F32>(x + span * kSpan + v * kLanes) * factor;
    round_to_bytes(bytes + span * kSpan, scaled);
  }
  if constexpr (S::kSeeded) {
    constexpr int kPart = S::kColumns / S::kParts;
    for (int part = 0; part < S::kParts; ++part) {
      const HalfSums sums = half_sums<kPart>(bytes + part * kPart);
      out.seeds[part] =
          kInt32Sums ? -zero * (sums.low + sums.high) : int16_pair(-zero * sums.low, -zero * sums.high);
    }
  }
  if constexpr (S::kReach > 0) out.mild = mildness_of<S>(bytes, zero);
  if constexpr (S::kMinimum == Minimum::kBlock) {
    out.sums[0] = as<uint32_t>(out.scale * static_cast<float>(sum_bytes<S::kColumns>(bytes)));
  } else if constexpr (S::kMinimum == Minimum::kSub) {
    const auto sum = [&](int sub) {
      return sum_bytes<S::kSub>(bytes + sub * S::kSub) << out.shifts[sub * S::kSub / kSpan];
    };
    for (int pair = 0; pair < S::kMinPairs; ++pair)
      out.sums[pair] = int16_pair(sum(2 * pair), sum(2 * pair + 1));
    for (int sub = 0; sub < 2 * S::kMinPairs && kSignedDots; ++sub)
      out.sums[S::kMinPairs + sub] = as<uint32_t>(static_cast<float>(sum(sub)));
  }
}

}  // namespace
}  // namespace llamacore
