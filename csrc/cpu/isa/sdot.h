// The products of signed bytes, on ARM's dot-product instructions.
#pragma once

#include "cpu/isa/arm.h"

namespace llamacore {
namespace {

// Each int32 of sums[t][v] gains its four signed bytes of codes(g, v) times those of inputs(t)[g], for
// `Groups` groups. One load brings four groups of a token, and the instruction picks among them.
template <int Groups, int Tokens, int Vectors>
LLAMACORE_INLINE void add_groups(U32 (&sums)[Tokens][Vectors], const auto& codes, const auto& inputs) {
  LLAMACORE_UNROLL
  for (int g = 0; g < Groups; g += 4) {
    int8x16_t x[Tokens];
    LLAMACORE_UNROLL
    for (int t = 0; t < Tokens; ++t) x[t] = load<int8x16_t>(inputs(t) + g);
    const auto add = [&]<int Lane>(Count<Lane>) __attribute__((always_inline)) {
      LLAMACORE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int8x16_t w = signed_bytes(codes(g + Lane, v));
        LLAMACORE_UNROLL
        for (int t = 0; t < Tokens; ++t)
          sums[t][v] = as<U32>(vdotq_laneq_s32(as<I32>(sums[t][v]), w, x[t], Lane));
      }
    };
    add(Count<0>()), add(Count<1>()), add(Count<2>()), add(Count<3>());
  }
}

// Each lane's low int16, and then each one's high int16.
template <class Pairs>
LLAMACORE_INLINE U32 apart(Pairs pairs) {
  return shuffled(pairs, U32{0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A});
}

// `dot2` of pairs that are `apart`, and the one pair `b`.
template <class Pairs>
LLAMACORE_INLINE U32 dot2_apart(U32 sums, Pairs a, uint32_t b) {
  const int16x4_t pair = as<int16x4_t>(vcreate_u32(b));
  const int32x4_t low = vmlal_lane_s16(as<I32>(sums), vget_low_s16(as<I16>(a)), pair, 0);
  return as<U32>(vmlal_high_lane_s16(low, as<I16>(a), pair, 1));
}

}  // namespace
}  // namespace llamacore
