// The primitives on ARM64's NEON, but for the products of bytes. They are described in scalar.h.
#pragma once

#include <arm_neon.h>

#include "cpu/isa/four_lanes.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE int8x16_t signed_bytes(U32 x) { return as<int8x16_t>(x); }

LLAMACORE_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

LLAMACORE_INLINE F32 load_halves(const uint8_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load<uint16x4_t>(from)));
}

LLAMACORE_INLINE F32 load_bfloats(const uint8_t* from) {
  return as<F32>(vshll_n_u16(load<uint16x4_t>(from), 16));
}

LLAMACORE_INLINE U32 load_bytes(const uint8_t* from) {
  return as<U32>(vmovl_s16(vget_low_s16(vmovl_s8(as<int8x8_t>(vdup_n_u32(load<uint32_t>(from)))))));
}

LLAMACORE_INLINE void store_halves(uint8_t* to, F32 x) { store(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

LLAMACORE_INLINE I32 max_lanes(I32 x) { return vdupq_n_s32(vmaxvq_s32(x)); }

LLAMACORE_INLINE void round_to_bytes(uint8_t* to, const F32* x) {
  const auto shorts = [&](int v) {
    return as<int8x16_t>(
        vuzp1q_s16(as<int16x8_t>(vcvtnq_s32_f32(x[v])), as<int16x8_t>(vcvtnq_s32_f32(x[v + 1]))));
  };
  for (int v = 0; v < 8; v += 4) store(to + kLanes * v, vuzp1q_s8(shorts(v), shorts(v + 2)));
}

// The narrowing is shared among a tile's products.
LLAMACORE_INLINE U32 dot2(U32 sums, U32 a, U32 b) {
  const int32x4_t low = vmlal_s16(as<I32>(sums), vmovn_s32(as<I32>(a)), vmovn_s32(as<I32>(b)));
  return as<U32>(vmlal_s16(low, vshrn_n_s32(as<I32>(a), 16), vshrn_n_s32(as<I32>(b), 16)));
}

LLAMACORE_INLINE U32 shuffled(U32 x, U32 places) {
  return as<U32>(vqtbl1q_u8(as<uint8x16_t>(x), as<uint8x16_t>(places)));
}

LLAMACORE_INLINE U32 byte_pair(U32 x, uint32_t low, uint32_t high) {
  return shuffled(x, U32{0, 4, 8, 12} * 0x00010001U + (0x80008000U | low | high << 16));
}

LLAMACORE_INLINE U32 spread_byte(U32 x, uint32_t i) {
  return shuffled(x, (U32{0, 4, 8, 12} + i) * 0x01010101U);
}

LLAMACORE_INLINE U32 translate(const LevelTable& table, U32 codes) {
  return shuffled(load<U32>(table.of), codes);
}

}  // namespace
}  // namespace llamacore
