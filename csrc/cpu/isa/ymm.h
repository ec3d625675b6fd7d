// The primitives on 256-bit vectors, but for the integer products. They are described in scalar.h.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/vector.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE __m256i raw(U32 x) { return as<__m256i>(x); }

LLAMACORE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

LLAMACORE_INLINE F32 load_halves(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

LLAMACORE_INLINE F32 load_bfloats(const uint8_t* from) {
  return as<F32>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(from)), 16));
}

LLAMACORE_INLINE U32 load_bytes(const uint8_t* from) {
  return as<U32>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

// A blend leaves the shuffle units to `zip`, as an insertion would not.
LLAMACORE_INLINE U32 load_quads(const uint8_t* from, size_t stride) {
  __m256i high = _mm256_broadcastsi128_si256(load<__m128i>(from + stride));
  asm("" : "+x"(high));
  return as<U32>(_mm256_blend_epi32(_mm256_castsi128_si256(load<__m128i>(from)), high, 0xF0));
}

template <int Bytes>
LLAMACORE_INLINE void store_low(uint8_t* to, U32 x) {
  constexpr U32 kPlaces = Bytes == 1
                              ? U32{0x0C080400, ~0U, 0, 0, ~0U, 0x0C080400}
                              : U32{0x05040100, 0x0D0C0908, ~0U, ~0U, ~0U, ~0U, 0x05040100, 0x0D0C0908};
  const __m256i picked = _mm256_shuffle_epi8(raw(x), raw(kPlaces));
  const __m128i joined = _mm256_castsi256_si128(picked) | _mm256_extracti128_si256(picked, 1);
  __builtin_memcpy(to, &joined, kLanes * Bytes);
}

LLAMACORE_INLINE Pair zip(U32 a, U32 b) {
  return {as<U32>(_mm256_unpacklo_epi32(raw(a), raw(b))), as<U32>(_mm256_unpackhi_epi32(raw(a), raw(b)))};
}

LLAMACORE_INLINE void store_halves(uint8_t* to, F32 x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

LLAMACORE_INLINE I32 max_lanes(I32 x) {
  x = greater(x, as<I32>(_mm256_permute2x128_si256(as<__m256i>(x), as<__m256i>(x), 1)));
  x = greater(x, as<I32>(_mm256_shuffle_epi32(as<__m256i>(x), 0x4E)));
  return greater(x, as<I32>(_mm256_shuffle_epi32(as<__m256i>(x), 0xB1)));
}

LLAMACORE_INLINE void round_to_bytes(uint8_t* to, const F32* x) {
  const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
  const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
  store(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high),
                                        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

LLAMACORE_INLINE U32 byte_pair(U32 x, uint32_t low, uint32_t high) {
  const U32 lane = U32{0, 4, 8, 12, 0, 4, 8, 12} * 0x00010001U;
  return as<U32>(_mm256_shuffle_epi8(raw(x), raw(lane + (0x80008000U | low | high << 16))));
}

LLAMACORE_INLINE U32 spread_byte(U32 x, uint32_t i) {
  return as<U32>(_mm256_shuffle_epi8(raw(x), raw((U32{0, 4, 8, 12, 0, 4, 8, 12} + i) * 0x01010101U)));
}

LLAMACORE_INLINE U32 translate(const LevelTable& table, U32 codes) {
  return as<U32>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table.of)), raw(codes)));
}

// Single loads are at least as fast as the gather instruction, which crawls on many processors.
template <class Book>
LLAMACORE_INLINE Pair look_up(const Book& book, const U32& numbers) {
  const auto* fours = reinterpret_cast<const uint8_t*>(&numbers);
  __m128i halves[2][2];
  LLAMACORE_UNROLL
  for (int half = 0; half < 2; ++half) {
    uint64_t a = load<uint64_t>(fours + 16 * half), b = load<uint64_t>(fours + 16 * half + 8);
    asm("" : "+r"(a), "+r"(b));  // or it loads each 16 bits on its own
    const auto entry = [&](uint64_t four, int i) {
      return static_cast<int>(book.of[four >> 16 * i & 0xFFFF]);
    };
    LLAMACORE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const __m128i two = _mm_insert_epi32(_mm_cvtsi32_si128(entry(a, i)), entry(a, i + 2), 1);
      halves[i][half] = _mm_insert_epi32(_mm_insert_epi32(two, entry(b, i), 2), entry(b, i + 2), 3);
    }
  }
  return {as<U32>(_mm256_set_m128i(halves[0][1], halves[0][0])),
          as<U32>(_mm256_set_m128i(halves[1][1], halves[1][0]))};
}

}  // namespace
}  // namespace llamacore
