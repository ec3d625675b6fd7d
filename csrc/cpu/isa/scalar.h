// The primitives in portable C++, for any processor. With four_lanes.h, it states what each primitive must
// do.
#pragma once

#include "cpu/kernel_set.h"

namespace llamacore {
constexpr int kLanes = 4;
constexpr Dots kDots = Dots::kPairs;
}  // namespace llamacore

#include "cpu/isa/four_lanes.h"

namespace llamacore {
namespace {

// May round once or twice.
LLAMACORE_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

LLAMACORE_INLINE F32 load_bfloats(const uint8_t* from) {
  return as<F32>(__builtin_convertvector(load<Halves>(from), U32) << 16);
}

LLAMACORE_INLINE F32 load_halves(const uint8_t* from) {
  const U32 half = __builtin_convertvector(load<Halves>(from), U32);
  const I32 size = as<I32>(half & 0x7FFF);
  const F32 normal = as<F32>((size << 13) + (size >= 0x7C00 ? 224 << 23 : 112 << 23));
  const F32 value = size < 0x400 ? to_floats(as<U32>(size)) * 0x1p-24F : normal;
  return as<F32>(as<U32>(value) | (half & 0x8000) << 16);
}

// A signed byte for each lane.
LLAMACORE_INLINE U32 load_bytes(const uint8_t* from) {
  return as<U32>(as<I32>(U32{from[0], from[1], from[2], from[3]} << 24) >> 24);
}

// Rounds to nearest even. |x| is at most 65504, or NaN.
LLAMACORE_INLINE void store_halves(uint8_t* to, F32 x) {
  const U32 size = as<U32>(x) & 0x7FFFFFFF;
  const U32 subnormal = as<U32>(as<F32>(size) + 0.5F) - as<uint32_t>(0.5F);  // 0.5's last bit is 2^-24
  const U32 normal = (size - (112U << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const U32 half = size > 0x7F800000 ? splat(0x7E00U) : size < 113U << 23 ? subnormal : normal;
  store(to, __builtin_convertvector(half | (as<U32>(x) >> 16 & 0x8000), Halves));
}

// The largest lane, in every lane.
LLAMACORE_INLINE I32 max_lanes(I32 x) { return greater(greater(x[0], x[1]), greater(x[2], x[3])) - I32{}; }

// Rounds 32 values of at most 127 in size to int8.
LLAMACORE_INLINE void round_to_bytes(uint8_t* to, const F32* x) {
  for (int i = 0; i < 32; ++i) to[i] = static_cast<uint8_t>(as<U32>(x[i / kLanes] + 0x1.8p23F)[i % kLanes]);
}

// Each int16 of `sums` gains, with wrap-around, two products of an unsigned byte of `codes` and a signed
// byte of `x`. The two together must fit an int16. With kInt32Sums, each int32 gains all four instead.
LLAMACORE_INLINE U32 dot4(U32 sums, U32 codes, U32 x) {
  return as<U32>(as<U16>(sums) + (as<U16>(codes) & 255) * as<U16>(even_bytes(x)) +
                 (as<U16>(codes) >> 8) * as<U16>(odd_bytes(x)));
}

// Each int16 is the sum of two products of signed bytes, none of them -128. Not needed with kInt32Sums.
LLAMACORE_INLINE U32 signed_products(U32 codes, U32 x) {
  return as<U32>(as<I16>(even_bytes(codes)) * as<I16>(even_bytes(x)) +
                 as<I16>(odd_bytes(codes)) * as<I16>(odd_bytes(x)));
}

// Each int32 of `sums` gains the two products of the signed int16 of `a` and `b`.
LLAMACORE_INLINE U32 dot2(U32 sums, U32 a, U32 b) {
  return sums + as<U32>(as<I32>(a << 16) >> 16) * as<U32>(as<I32>(b << 16) >> 16) +
         as<U32>(as<I32>(a) >> 16) * as<U32>(as<I32>(b) >> 16);
}

// Two bytes of each lane, as unsigned int16.
LLAMACORE_INLINE U32 byte_pair(U32 x, uint32_t low, uint32_t high) {
  return (x >> 8 * low & 255) | (x >> 8 * high & 255) << 16;
}

// Byte i of each lane, in all four of its bytes.
LLAMACORE_INLINE U32 spread_byte(U32 x, uint32_t i) { return (x >> 8 * i & 255) * 0x01010101U; }

// Each byte of `codes`, from 0 to 15, becomes its entry in the table.
[[maybe_unused]] U32 translate(const LevelTable& table, U32 codes) {
  U8 bytes = as<U8>(codes);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table.of[bytes[i]];
  return as<U32>(bytes);
}

}  // namespace
}  // namespace llamacore
