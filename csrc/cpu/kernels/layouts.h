// Where each quantized format keeps its codes and scales in a block of a panel (panel_order.h).
//
// A block has kColumns columns, and a weight is
//   scale * run_scale * (code - kZero) + the format's minimum.
// Codes come in groups of 4 columns, a byte each. The products of a run of kRun columns may be summed in
// int16, half of them in each of a lane's two, so kRun is as long as kRun / 2 * |code - kZero| * 127 fits.
// VNNI sums in int32, but scales a sum fastest if it fits an int16, as that of kShortRun columns does.
// With most inputs a whole run's does too, which kReach, the largest |code - kZero|, lets a prompt find out.
#pragma once

#include "cpu/kernels/entry_points.h"
#include "cpu/panel_order.h"

namespace llamacore {
namespace {

// One vector's rows of a block. Offsets are those of the block in the file.
template <Type kType>
struct Lanes {
  struct Places {
    int of[256];
  };
  static constexpr Places kPlaces = [] {
    Places places{};
    int next = 0;
    for (const Field& field : panel_order(kType).fields) {
      for (int i = 0; i < field.bytes; ++i) places.of[field.offset + i] = kPanelRows * next++;
    }
    return places;
  }();

  const uint8_t* block;
  int vector;

  // `index` counts words within one field, and need not be a constant.
  LLAMACORE_INLINE U32 word(int offset, int index = 0) const {
    return load<U32>(block + kPlaces.of[offset] + 4 * kPanelRows * index + 4 * kLanes * vector);
  }
  LLAMACORE_INLINE F32 half(int offset) const {
    return load_halves(block + kPlaces.of[offset] + 2 * kLanes * vector);
  }
  // A Unit::kHalf's bits, in the top of each lane.
  LLAMACORE_INLINE U32 high_half(int offset) const {
    return as<U32>(load_bfloats(block + kPlaces.of[offset] + 2 * kLanes * vector));
  }
  LLAMACORE_INLINE U32 byte(int offset) const {
    return load_bytes(block + kPlaces.of[offset] + kLanes * vector) & 255;
  }

  // In each byte of a word, `count` bits from bit `from`, moved to bit `to`.
  LLAMACORE_INLINE U32 bits(int offset, int from, int count, int to = 0) const {
    const U32 moved = from >= to ? word(offset) >> (from - to) : word(offset) << (to - from);
    return moved & ((1U << count) - 1) * 0x01010101U << to;
  }
};

enum class Minimum : uint8_t {
  kNone,
  kBlock,  // + min
  kSub,    // - min * sub_min, for every kSub columns
};

enum class Codes : uint8_t {
  kUnsigned,  // or any bytes, with kSignedDots
  kSigned,    // bytes that are too large for dot4, so every group is widened
  kWide,      // see Q8_0
};

// What 4-bit codes stand for, plus a zero point.
template <const LevelTable& Table, int Zero>
LLAMACORE_INLINE U32 levels(U32 codes) {
  static constexpr LevelTable kRaised = [] {
    LevelTable raised{};
    // NOLINTNEXTLINE(readability-redundant-parentheses): it sees some around a template's reference
    for (int i = 0; i < 16; ++i) raised.of[i] = static_cast<int8_t>(Table.of[i] + Zero);
    return raised;
  }();
  return translate(kRaised, codes);
}

// Byte i of a lane less a bias, as the factor for a run's sums: in the int32, or in both int16.
LLAMACORE_INLINE U32 run_factor(U32 bytes, int i, int16_t bias = 0) {
  if constexpr (kInt32Sums) return (bytes >> 8 * i & 255) - bias;
  return as<U32>(as<I16>(byte_pair(bytes, i, i)) - bias);
}

constexpr uint32_t kUnitFactor = kInt32Sums ? 1 : 0x00010001;

struct Flat {
  static constexpr int kColumns = 32, kRun = 32, kShortRun = 0, kReach = 0, kZero = 0, kSub = 0;
  static constexpr Minimum kMinimum = Minimum::kNone;
  static constexpr Codes kCodes = Codes::kUnsigned;
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(0); }
  LLAMACORE_INLINE static F32 min(auto w) { return w.half(2); }
  LLAMACORE_INLINE static U32 run_scale(auto /*w*/, int /*run*/) { return splat(kUnitFactor); }

  LLAMACORE_INLINE static U32 nibbles(auto w, int offset, int g) {
    return w.bits(offset + g % 4 * 4, g / 4 * 4, 4);
  }
};

struct Q4_0 : Flat {
  static constexpr Type kType = Type::kQ4_0;
  static constexpr int kBytes = 18, kZero = 8;
  LLAMACORE_INLINE static U32 codes(auto w, int g) { return nibbles(w, 2, g); }
};

struct Q4_1 : Flat {
  static constexpr Type kType = Type::kQ4_1;
  static constexpr int kBytes = 20;
  static constexpr Minimum kMinimum = Minimum::kBlock;
  LLAMACORE_INLINE static U32 codes(auto w, int g) { return nibbles(w, 4, g); }
};

struct Q5_0 : Flat {
  static constexpr Type kType = Type::kQ5_0;
  static constexpr int kBytes = 22, kZero = 16;
  LLAMACORE_INLINE static U32 codes(auto w, int g) { return nibbles(w, 6, g) | w.bits(2, g, 1, 4); }
};

struct Q5_1 : Flat {
  static constexpr Type kType = Type::kQ5_1;
  static constexpr int kBytes = 24, kRun = kInt32Sums ? 32 : 16;
  static constexpr Minimum kMinimum = Minimum::kBlock;
  LLAMACORE_INLINE static U32 codes(auto w, int g) { return nibbles(w, 8, g) | w.bits(4, g, 1, 4); }
};

// Two products of signed 8-bit codes can overflow a byte multiply, so these are "wide": a group is 2 columns
// as int16, in the order 0, 2, 1, 3. That costs no more than the sign trick, and allows 16-bit inputs.
// Signed dot products are four times as fast as that, and take 8-bit inputs.
struct Q8_0 : Flat {
  static constexpr Type kType = Type::kQ8_0;
  static constexpr int kBytes = 34;
  static constexpr Codes kCodes = kSignedDots ? Codes::kUnsigned : Codes::kWide;
  LLAMACORE_INLINE static U32 codes(auto w, int g) {
    if (kSignedDots) return w.word(2 + 4 * g);
    const U32 word = w.word(2 + g / 2 * 4);
    return g % 2 == 0 ? even_bytes(word) : odd_bytes(word);
  }
};

struct IQ4_NL : Flat {
  static constexpr Type kType = Type::kIQ4_NL;
  static constexpr int kBytes = 18, kZero = kDots == Dots::kQuads ? 128 : 0;
  static constexpr Codes kCodes = kInt32Sums ? Codes::kUnsigned : Codes::kSigned;
  LLAMACORE_INLINE static U32 codes(auto w, int g) { return levels<kIq4Levels, kZero>(nibbles(w, 2, g)); }
};

struct MXFP4 : Flat {
  static constexpr Type kType = Type::kMXFP4;
  static constexpr int kBytes = 17, kZero = 12;
  LLAMACORE_INLINE static U32 codes(auto w, int g) { return levels<kFp4Levels, kZero>(nibbles(w, 1, g)); }
  // The two smallest scales are subnormal, and count as 0.
  LLAMACORE_INLINE static F32 scale(auto w) { return as<F32>((greater(w.byte(0), splat(1U)) - 1) << 23); }
};

struct Nested {
  static constexpr int kColumns = 256, kRun = 16, kShortRun = 0, kReach = 0, kZero = 0, kSub = 0;
  static constexpr Minimum kMinimum = Minimum::kNone;
  static constexpr Codes kCodes = Codes::kUnsigned;

  // Group g of `Bits`-wide fields that fill the low bits of `Span` bytes first.
  template <int Bits, int Span>
  LLAMACORE_INLINE static U32 field(auto w, int offset, int g, int to = 0) {
    constexpr int kPerByte = 8 / Bits;
    const int column = 4 * g;
    return w.bits(offset + column / (Span * kPerByte) * Span + column % Span, column / Span % kPerByte * Bits,
                  Bits, to);
  }
};

struct Q2_K : Nested {
  static constexpr Type kType = Type::kQ2_K;
  static constexpr int kBytes = 84, kShortRun = 16, kSub = 16;
  static constexpr Minimum kMinimum = Minimum::kSub;
  LLAMACORE_INLINE static U32 codes(auto w, int g) { return field<2, 32>(w, 16, g); }
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(80); }
  LLAMACORE_INLINE static F32 min(auto w) { return w.half(82); }
  LLAMACORE_INLINE static U32 run_scale(auto w, int run) {
    return run_factor(w.bits(run / 4 * 4, 0, 4), run % 4);
  }
  LLAMACORE_INLINE static U32 sub_mins(auto w, int pair) {
    return byte_pair(w.bits(pair / 2 * 4, 4, 4), pair % 2 * 2, pair % 2 * 2 + 1);
  }
};

struct Q3_K : Nested {
  static constexpr Type kType = Type::kQ3_K;
  static constexpr int kBytes = 110, kShortRun = 16, kZero = 4;
  LLAMACORE_INLINE static U32 codes(auto w, int g) {
    return field<2, 32>(w, 32, g) | field<1, 32>(w, 0, g, 2);
  }
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(108); }
  LLAMACORE_INLINE static U32 run_scale(auto w, int run) {
    return run_factor(field<4, 8>(w, 96, run / 4) | field<2, 4>(w, 104, run / 4, 4), run % 4, 32);
  }
};

struct Q4_K : Nested {
  static constexpr Type kType = Type::kQ4_K;
  static constexpr int kBytes = 144, kRun = 32, kShortRun = 16, kReach = 15, kSub = 32;
  static constexpr Minimum kMinimum = Minimum::kSub;
  LLAMACORE_INLINE static U32 codes(auto w, int g) { return field<4, 32>(w, 16, g); }
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(0); }
  LLAMACORE_INLINE static F32 min(auto w) { return w.half(2); }
  LLAMACORE_INLINE static U32 run_scale(auto w, int run) {
    return run_factor(six_bits(w, 0, run / 4), run % 4);
  }
  LLAMACORE_INLINE static U32 sub_mins(auto w, int pair) {
    return byte_pair(six_bits(w, 1, pair / 2), pair % 2 * 2, pair % 2 * 2 + 1);
  }

  // The first or second four of the scales (kind 0) or the minimums (kind 1).
  LLAMACORE_INLINE static U32 six_bits(auto w, int kind, int four) {
    return four == 0 ? w.bits(4 + 4 * kind, 0, 6) : w.bits(12, 4 * kind, 4) | w.bits(4 + 4 * kind, 6, 2, 4);
  }
};

struct Q5_K : Q4_K {
  static constexpr Type kType = Type::kQ5_K;
  static constexpr int kBytes = 176, kRun = kInt32Sums ? 32 : 16, kShortRun = 0, kReach = 31;
  LLAMACORE_INLINE static U32 codes(auto w, int g) {
    return field<4, 32>(w, 48, g) | field<1, 32>(w, 16, g, 4);
  }
  LLAMACORE_INLINE static U32 run_scale(auto w, int run) {
    return Q4_K::run_scale(w, run * kRun / Q4_K::kRun);
  }
};

struct Q6_K : Nested {
  static constexpr Type kType = Type::kQ6_K;
  static constexpr int kBytes = 210, kShortRun = 8, kReach = 32, kZero = 32;
  LLAMACORE_INLINE static U32 codes(auto w, int g) {
    return field<4, 64>(w, 0, g) | field<2, 32>(w, 128, g, 4);
  }
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(208); }
  LLAMACORE_INLINE static U32 run_scale(auto w, int run) {
    return run_factor(w.word(192 + run / 4 * 4) ^ 0x80808080U, run % 4, 128);
  }
};

// The arithmetic that a layout needs. Layouts of one shape share the code for it.
template <int Columns, int Run, int ShortRun, int Reach, bool Seeded, Codes Kind, Minimum Min, int Sub>
struct Shape {
  static constexpr int kColumns = Columns, kRun = Run, kReach = Reach, kSub = Sub;
  static constexpr bool kSeeded = Seeded;  // has a zero point
  static constexpr bool kSigned = Kind == Codes::kSigned, kWide = Kind == Codes::kWide;
  static constexpr Minimum kMinimum = Min;

  static constexpr int kRuns = kColumns / kRun;
  static constexpr int kRunGroups = kRun / (kWide ? 2 : 4);
  static constexpr int kGroups = kRuns * kRunGroups;
  // A run is summed and scaled in parts.
  static constexpr bool kShortSums = ShortRun != 0;
  static constexpr int kRunParts = kShortSums ? kRun / greater(ShortRun, 1) : 1, kParts = kRuns * kRunParts;
  static constexpr bool kNested = kColumns == Nested::kColumns;
  static constexpr int kMinPairs = kMinimum == Minimum::kSub ? kColumns / greater(kSub, 1) / 2 : 0;
};

template <class L>
using ShapeOf = Shape<L::kColumns, L::kRun, kDots == Dots::kQuads ? L::kShortRun : 0,
                      kDots == Dots::kQuads ? L::kReach : 0, L::kZero != 0, L::kCodes, L::kMinimum, L::kSub>;

}  // namespace
}  // namespace llamacore
