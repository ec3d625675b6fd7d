// The primitives on 512-bit vectors, but for the integer products. They are described in scalar.h.
#pragma once

#if !defined(__clang__)  // GCC 12 warns of the undefined vectors inside its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "cpu/kernels/vector.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE __m512i raw(U32 x) { return as<__m512i>(x); }

LLAMACORE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

LLAMACORE_INLINE F32 load_halves(const uint8_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

LLAMACORE_INLINE F32 load_bfloats(const uint8_t* from) {
  return as<F32>(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(from)), 16));
}

LLAMACORE_INLINE U32 load_bytes(const uint8_t* from) {
  return as<U32>(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}

LLAMACORE_INLINE U32 load_quads(const uint8_t* from, size_t stride) {
  __m512i quads = _mm512_castsi128_si512(load<__m128i>(from));
  quads = _mm512_inserti32x4(quads, load<__m128i>(from + stride), 1);
  quads = _mm512_inserti32x4(quads, load<__m128i>(from + 2 * stride), 2);
  return as<U32>(_mm512_inserti32x4(quads, load<__m128i>(from + 3 * stride), 3));
}

template <int Bytes>
LLAMACORE_INLINE void store_low(uint8_t* to, U32 x) {
  Bytes == 1 ? store(to, _mm512_cvtepi32_epi8(raw(x))) : store(to, _mm512_cvtepi32_epi16(raw(x)));
}

LLAMACORE_INLINE Pair zip(U32 a, U32 b) {
  return {as<U32>(_mm512_unpacklo_epi32(raw(a), raw(b))), as<U32>(_mm512_unpackhi_epi32(raw(a), raw(b)))};
}

LLAMACORE_INLINE void store_halves(uint8_t* to, F32 x) {
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

LLAMACORE_INLINE I32 max_lanes(I32 x) { return _mm512_reduce_max_epi32(as<__m512i>(x)) - I32{}; }

LLAMACORE_INLINE void round_to_bytes(uint8_t* to, const F32* x) {
  for (int v = 0; v < 2; ++v) store(to + v * kLanes, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x[v])));
}

LLAMACORE_INLINE U32 byte_pair(U32 x, uint32_t low, uint32_t high) {
  const U32 lane = U32{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x00010001U;
  return as<U32>(_mm512_shuffle_epi8(raw(x), raw(lane + (0x80008000U | low | high << 16))));
}

LLAMACORE_INLINE U32 spread_byte(U32 x, uint32_t i) {
  const U32 lane{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
  return as<U32>(_mm512_shuffle_epi8(raw(x), raw((lane + i) * 0x01010101U)));
}

LLAMACORE_INLINE U32 translate(const LevelTable& table, U32 codes) {
  return as<U32>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table.of)), raw(codes)));
}

// One permutation picks from 64 entries, so a tree of them is faster than a gather.
template <int Entries>
LLAMACORE_INLINE __m512i pick(const uint16_t* entries, __m512i numbers) {
  if constexpr (Entries == 64) {
    return _mm512_permutex2var_epi16(load<__m512i>(entries), numbers, load<__m512i>(entries + 32));
  } else {
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(numbers, _mm512_set1_epi16(Entries / 2)),
                                   pick<Entries / 2>(entries, numbers),
                                   pick<Entries / 2>(entries + Entries / 2, numbers));
  }
}

template <class Book>
LLAMACORE_INLINE Pair look_up(const Book& book, U32 numbers) {
  const U32 both = as<U32>(pick<Book::kEntries>(book.brief, raw(numbers)));
  return {(both & 0x0F0F) | (both << 12 & 0x0F0F0000), (both >> 16 & 0x0F0F) | (both >> 4 & 0x0F0F0000)};
}

}  // namespace
}  // namespace llamacore
