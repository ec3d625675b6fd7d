// The layouts of IQ1, IQ2 and IQ3, whose bit fields quant/format.cpp describes.
//
// They keep their entry numbers in a panel, and so their size. A step looks the entries up, adds each
// column's sign to its rank, and translates that to a code.
#pragma once

#include "cpu/kernels/stepped_layouts.h"
#include "quant/codebooks.h"

namespace llamacore {
namespace {

// The code for a rank is at `stride` times the rank, and that for its negative comes next.
template <int Ranks>
consteval LevelTable signed_levels(const int (&sizes)[Ranks], int stride) {
  LevelTable table{};
  for (int i = 0; i < Ranks; ++i) {
    table.of[stride * i] = static_cast<int8_t>(sizes[i]);
    table.of[stride * i + 1] = static_cast<int8_t>(-sizes[i]);
  }
  return table;
}

constexpr LevelTable kIq2Levels = signed_levels(kIq2Sizes, 4);
constexpr LevelTable kIq3XxsLevels = signed_levels(kIq3XxsSizes, 2);
constexpr LevelTable kIq3SLevels = signed_levels(kIq3SSizes, 2);
// In eighths. Here the sign is that of the move.
constexpr LevelTable kIq1Levels{{-7, -9, 0, 0, 1, -1, 0, 0, 9, 7}};

struct Entries {
  U32 of[4];
};

template <const auto* Book, const LevelTable& Levels, int Zero>
struct Coded : Stepped {
  static constexpr int kZero = Zero;
  static constexpr bool kSlow = true;
  static constexpr int kNumbers = Step::kColumns / Book->kWidth / 4;

  // From a byte each of `low` and a field each of `Stride` bits of `high`.
  template <int Stride = 0>
  LLAMACORE_INLINE static Numbers four(U32 low, U32 high = U32{}) {
    constexpr uint32_t kTops = (Book->kEntries - 256) * 0x00010001U;
    const U32 tops = (high & ((1U << 2 * Stride) - 1)) | high >> 2 * Stride << 16;
    return {(low & 0x00FF00FF) | (tops << 8 & kTops),
            (low >> 8 & 0x00FF00FF) | (tops << (8 - Stride) & kTops)};
  }

  LLAMACORE_INLINE static Entries entries(const Numbers& numbers) {
    const Pair even = look_up(*Book, numbers.even), odd = look_up(*Book, numbers.odd);
    return {{even.low, odd.low, even.high, odd.high}};
  }

  // Group g of a step. Bit i of `signs` is set if column i is negative.
  LLAMACORE_INLINE static U32 signed_group(U32 places, U32 signs, int g) {
    const U8 byte = as<U8>(spread_byte(signs, g / 2));
    const U8 bits = as<U8>(splat(0x08040201U << g % 2 * 4));
    // NOLINTNEXTLINE(readability-redundant-parentheses): it sees some around a template's reference
    return levels<Levels, Zero>(as<U32>(as<U8>(places) - as<U8>((byte & bits) == bits)));
  }

  // A step from four entries of 8 columns, or eight of 4.
  LLAMACORE_INLINE static Step expand(const Entries& all, U32 signs, U32 first_scale, U32 second_scale) {
    Step out{.groups = {}, .scales = {odd_factor(first_scale), odd_factor(second_scale)}};
    LLAMACORE_UNROLL
    for (int g = 0; g < Step::kGroups; ++g)
      out.groups[g] = signed_group(all.of[g / 2] << g % 2 * 2 & 0x0C0C0C0C, signs, g);
    return out;
  }
  LLAMACORE_INLINE static Step expand(const Entries& first, const Entries& second, U32 signs, U32 scale) {
    Step out{.groups = {}, .scales = {odd_factor(scale), odd_factor(scale)}};
    LLAMACORE_UNROLL
    for (int g = 0; g < Step::kGroups; ++g)
      out.groups[g] = signed_group((g < 4 ? first : second).of[g % 4], signs, g);
    return out;
  }

  LLAMACORE_INLINE static U32 odd_factor(U32 scale) {
    return kInt32Sums ? 2 * scale + 1 : run_factor(2 * scale + 1, 0);
  }

  // Each byte of 7 signs gains the eighth, which makes the number of negatives even.
  LLAMACORE_INLINE static U32 even_signs(U32 sevens) {
    U32 parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    return sevens | ((parity ^ parity << 1) & 0x80808080);
  }
  // The same from the low 28 bits of a word.
  LLAMACORE_INLINE static U32 packed_signs(U32 word) {
    const U32 pairs = (word & 0x3FFF) | (word << 2 & 0x3FFF0000);
    return even_signs((pairs & 0x007F007F) | (pairs << 1 & 0x7F007F00));
  }

  // Step s's share of a field with `Bits` for each step, under those of later steps.
  template <int Bits>
  LLAMACORE_INLINE static U32 share(auto w, int offset, unsigned s) {
    return w.word(offset, static_cast<int>(s * Bits / 32)) >> s * Bits % 32;
  }
};

using Iq1 = Coded<&kIq1Book, kIq1Levels, 9>;

struct IQ1_S : Iq1 {
  static constexpr Type kType = Type::kIQ1_S;
  static constexpr int kBytes = 50;
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(0) * 0.125F; }
  LLAMACORE_INLINE static Numbers numbers(auto w, int s) {
    return four<3>(w.word(2, s), share<16>(w, 34, s));
  }
  LLAMACORE_INLINE static Step step(auto w, int s, const Numbers* n) {
    const U32 high = share<16>(w, 34, s), scale = high >> 12 & 7;
    return expand(entries(*n), as<U32>(as<I32>(high << 16) >> 31), scale, scale);
  }
};

struct IQ1_M : Iq1 {
  static constexpr Type kType = Type::kIQ1_M;
  static constexpr int kBytes = 56, kRun = 16;
  LLAMACORE_INLINE static F32 scale(auto w) {
    const U32 nibbles = (w.word(48) >> 12 & 0x000F000F) | (w.word(52) >> 4 & 0x0F000F00);
    const Halves halves = __builtin_convertvector(nibbles | nibbles >> 12, Halves);
    return load_halves(reinterpret_cast<const uint8_t*>(&halves)) * 0.125F;
  }
  LLAMACORE_INLINE static Numbers numbers(auto w, int s) {
    return four<4>(w.word(0, s), share<16>(w, 32, s));
  }
  LLAMACORE_INLINE static Step step(auto w, int s, const Numbers* n) {
    const U32 high = share<16>(w, 32, s), scales = share<16>(w, 48, s / 2) >> s % 2 * 6;
    const U32 pairs = byte_pair(high, 0, 1);
    const U32 signs = as<U32>((as<U8>(pairs | pairs << 4) & 8) == 8);
    return expand(entries(*n), signs, scales & 7, scales >> 3 & 7);
  }
};

template <const auto* Book, int ScaledColumns>
struct Iq2 : Coded<Book, kIq2Levels, 43> {
  static constexpr int kRun = kInt32Sums ? ScaledColumns : 8;
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(0) * 0.125F; }
};

struct IQ2_XXS : Iq2<&kIq2XxsBook, 32> {
  static constexpr Type kType = Type::kIQ2_XXS;
  static constexpr int kBytes = 66;
  LLAMACORE_INLINE static Numbers numbers(auto w, int s) { return four(w.word(2, 2 * s)); }
  LLAMACORE_INLINE static Step step(auto w, int s, const Numbers* n) {
    const U32 word = w.word(6, 2 * s);
    return expand(entries(*n), packed_signs(word), word >> 28, word >> 28);
  }
};

struct IQ2_XS : Iq2<&kIq2XsBook, 16> {
  static constexpr Type kType = Type::kIQ2_XS;
  static constexpr int kBytes = 74;
  LLAMACORE_INLINE static Numbers numbers(auto w, int s) {
    const U32 first = w.word(2, 2 * s), second = w.word(6, 2 * s);
    return {(first & 0x01FF) | (second << 16 & 0x01FF0000), (first >> 16 & 0x01FF) | (second & 0x01FF0000)};
  }
  LLAMACORE_INLINE static Step step(auto w, int s, const Numbers* n) {
    const U32 first = w.word(2, 2 * s), second = w.word(6, 2 * s), scales = share<8>(w, 66, s);
    const U32 sevens =
        (first >> 8 & 0x00FE) | (first >> 16 & 0xFE00) | (second << 8 & 0x00FE0000) | (second & 0xFE000000);
    return expand(entries(*n), even_signs(sevens >> 1), scales & 15, scales >> 4 & 15);
  }
};

struct IQ2_S : Iq2<&kIq2SBook, 16> {
  static constexpr Type kType = Type::kIQ2_S;
  static constexpr int kBytes = 82;
  LLAMACORE_INLINE static Numbers numbers(auto w, int s) { return four<2>(w.word(2, s), share<8>(w, 66, s)); }
  LLAMACORE_INLINE static Step step(auto w, int s, const Numbers* n) {
    const U32 scales = share<8>(w, 74, s);
    return expand(entries(*n), w.word(34, s), scales & 15, scales >> 4 & 15);
  }
};

struct IQ3_XXS : Coded<&kIq3XxsBook, kIq3XxsLevels, 31> {
  static constexpr Type kType = Type::kIQ3_XXS;
  static constexpr int kBytes = 98, kRun = kInt32Sums ? 32 : 16;
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(0) * 0.5F; }
  LLAMACORE_INLINE static Numbers numbers(auto w, int i) { return four(w.word(2, i)); }
  LLAMACORE_INLINE static Step step(auto w, int s, const Numbers* n) {
    const U32 word = w.word(66, s);
    return expand(entries(n[0]), entries(n[1]), packed_signs(word), word >> 28);
  }
};

struct IQ3_S : Coded<&kIq3SBook, kIq3SLevels, 15> {
  static constexpr Type kType = Type::kIQ3_S;
  static constexpr int kBytes = 110;
  LLAMACORE_INLINE static Numbers numbers(auto w, int i) { return four<1>(w.word(2, i), share<4>(w, 66, i)); }
  LLAMACORE_INLINE static Step step(auto w, int s, const Numbers* n) {
    return expand(entries(n[0]), entries(n[1]), w.word(74, s), share<4>(w, 106, s) & 15);
  }
};

}  // namespace
}  // namespace llamacore
