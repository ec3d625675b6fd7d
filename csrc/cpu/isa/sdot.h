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

}  // namespace
}  // namespace llamacore
