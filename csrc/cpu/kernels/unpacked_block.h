// A block of weights as a prompt's tiles read it from the first-level cache: a byte for each code, and whole
// vectors of scales.
#pragma once

#include "cpu/kernels/input.h"

namespace llamacore {
namespace {

// Each input that a slab's tile loads serves at least two vectors, or loads would set the pace.
constexpr int kSlabVectors = greater(kPanelVectors, 2), kSlabPanels = kSlabVectors / kPanelVectors;

constexpr float kLargeFloat = 0x1.8p23F;  // an integer may be added to its bits

template <class S>
LLAMACORE_INLINE U32 shifted(U32 factor, uint32_t shift) {
  if constexpr (S::kShortSums) return factor << splat(shift) & 0xFFFF;
  return kInt32Sums ? factor << splat(shift) : as<U32>(as<U16>(factor) << shift);
}

template <class S>
struct UnpackedBlock {
  // ARM's cores have loads to spare, and arithmetic is scarce. So there the codes have lost their zero point.
  static constexpr bool kReady = kSignedDots, kSquares = kDots == Dots::kSquares;
  // A run's scale is at hand for each step of the inputs.
  static constexpr int kSteps = S::kNested ? kMostShift + 1 : 1;
  U32 all_codes[S::kGroups][kSlabVectors];
  U32 run_scales[S::kNested ? S::kRuns : 1][kSteps][kSlabVectors];
  U32 all_sub_mins[greater(S::kMinPairs, 1)][kSlabVectors];
  F32 scales[kSlabVectors], mins[kSlabVectors];
  // Only a ready block has these, and its `mins` are negated.
  F32 float_sub_mins[kReady ? greater(2 * S::kMinPairs, 1) : 1][kSlabVectors];
  F32 offsets[kReady ? kSlabVectors : 1];  // which take kLargeFloat out of a scaled sum

  LLAMACORE_INLINE void set_run_scale(int run, int v, U32 scale) {
    LLAMACORE_UNROLL
    for (int shift = 0; shift < kSteps; ++shift) run_scales[run][shift][v] = shifted<S>(scale, shift);
  }

  __attribute__((noinline)) void make_ready(uint8_t zero) {
    for (int v = 0; v < kSlabVectors; ++v) {
      for (auto& group : all_codes) group[v] = as<U32>(as<U8>(group[v]) - zero);
      if constexpr (kReady) offsets[v] = scales[v] * -kLargeFloat;
      if constexpr (kReady && S::kMinimum == Minimum::kSub) {
        for (int sub = 0; sub < 2 * S::kMinPairs; ++sub)
          float_sub_mins[sub][v] = to_floats(all_sub_mins[sub / 2][v] >> sub % 2 * 16 & 0xFFFF);
        mins[v] = -mins[v];
      }
    }
    if constexpr (kSquares) to_squares(all_codes);
  }

  LLAMACORE_INLINE U32 codes(int g, int v) const { return all_codes[g][v]; }
  LLAMACORE_INLINE U32 run_scale(int run, int v) const {
    return S::kNested ? run_scales[run][0][v] : splat(kUnitFactor);
  }
  LLAMACORE_INLINE U32 sub_mins(int pair, int v) const { return all_sub_mins[pair][v]; }
  LLAMACORE_INLINE F32 scale(int v) const { return scales[v]; }
  LLAMACORE_INLINE F32 min(int v) const { return mins[v]; }
};

template <class Block>
concept Ready = Block::kReady;

}  // namespace
}  // namespace llamacore
