// Layouts that decode a step of 32 columns at a time, in a loop. Unrolled like those of layouts.h, they
// would take several times as long to compile, and some would not fit the instruction cache.
#pragma once

#include "cpu/kernels/layouts.h"

namespace llamacore {
namespace {

// One vector's rows of a step.
struct Step {
  static constexpr int kColumns = 32, kGroups = kColumns / 4;
  U32 groups[kGroups];
  U32 scales[2] = {splat(kUnitFactor), splat(kUnitFactor)};  // for each 16 columns
};

// Four entry numbers of a codebook for each row, as int16: the first and third, and the second and fourth.
struct Numbers {
  U32 even, odd;
};

struct Stepped : Nested {
  static constexpr int kRun = 32;
  static constexpr int kNumbers = 0;    // how many `Numbers` a step looks up
  static constexpr bool kSlow = false;  // to decode, so that even two tokens share an unpacked slab
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(0); }
};

// Decodes one vector's rows of a block. All entry numbers are worked out first, since it takes long for one
// to get from a vector to an address, and each step would wait for that.
template <class L>
class Steps {
 public:
  LLAMACORE_INLINE explicit Steps(Lanes<L::kType> w) : w_(w) {
    if constexpr (kAll > 0) {
      LLAMACORE_UNROLL
      for (int i = 0; i < kAll; ++i) numbers_[i] = L::numbers(w, i);
    }
  }

  LLAMACORE_INLINE Step operator[](int s) const {
    if constexpr (kAll > 0) {
      return L::step(w_, s, numbers_ + s * L::kNumbers);
    } else {
      return L::step(w_, s);
    }
  }

 private:
  static constexpr int kAll = L::kColumns / Step::kColumns * L::kNumbers;
  Lanes<L::kType> w_;
  Numbers numbers_[greater(kAll, 1)];
};

struct IQ4_XS : Stepped {
  static constexpr Type kType = Type::kIQ4_XS;
  static constexpr int kBytes = 136, kZero = IQ4_NL::kZero;
  static constexpr Codes kCodes = IQ4_NL::kCodes;
  LLAMACORE_INLINE static Step step(auto w, int s) {
    Step out;
    LLAMACORE_UNROLL
    for (int g = 0; g < Step::kGroups; ++g)
      out.groups[g] = levels<kIq4Levels, kZero>(w.word(8, 4 * s + g % 4) >> g / 4 * 4 & 0x0F0F0F0F);
    const U32 scale = (w.word(4) >> 4 * s & 15) | (w.high_half(2) >> (12 + 2 * s) & 0x30);
    out.scales[0] = out.scales[1] = run_factor(scale, 0, 32);
    return out;
  }
};

struct TQ1_0 : Stepped {
  static constexpr Type kType = Type::kTQ1_0;
  static constexpr int kBytes = 54, kZero = 1;
  static constexpr bool kSlow = true;
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(52); }
  LLAMACORE_INLINE static Step step(auto w, int s) {
    Step out;
    LLAMACORE_UNROLL
    for (int g = 0; g < Step::kGroups; ++g) {
      const Trit trit = kTrits.of[Step::kColumns * s + 4 * g];
      const U16 bytes = as<U16>(w.word(0, trit.byte / 4)), factor = as<U16>(splat(trit.factor * 0x00010001U));
      // Three times the fraction has the digit in its high byte.
      const U16 even = (bytes * factor & 0x00FF) * 3, odd = ((bytes >> 8) * factor & 0x00FF) * 3;
      out.groups[g] = as<U32>(even >> 8 | (odd & 0xFF00));
    }
    return out;
  }
};

struct TQ2_0 : Stepped {
  static constexpr Type kType = Type::kTQ2_0;
  static constexpr int kBytes = 66, kZero = 1;
  LLAMACORE_INLINE static F32 scale(auto w) { return w.half(64); }
  LLAMACORE_INLINE static Step step(auto w, int s) {
    Step out;
    LLAMACORE_UNROLL
    for (int g = 0; g < Step::kGroups; ++g)
      out.groups[g] = w.word(0, s / 4 * 8 + g) >> s % 4 * 2 & 0x03030303;
    return out;
  }
};

struct Q1_0 : Stepped {
  static constexpr Type kType = Type::kQ1_0;
  static constexpr int kColumns = 128, kBytes = 18, kZero = 1;
  LLAMACORE_INLINE static Step step(auto w, int s) {
    Step out;
    const U32 bits = w.word(2, s);
    LLAMACORE_UNROLL
    for (int g = 0; g < Step::kGroups; ++g)
      out.groups[g] = (g == 0 ? bits << 1 : bits >> (g - 1)) & 0x02020202;
    return out;
  }
};

struct Q2_0 : Stepped {
  static constexpr Type kType = Type::kQ2_0;
  static constexpr int kColumns = 64, kBytes = 18, kZero = 1;
  LLAMACORE_INLINE static Step step(auto w, int s) {
    Step out;
    LLAMACORE_UNROLL
    for (int g = 0; g < Step::kGroups; ++g)
      out.groups[g] = w.word(2, 2 * s + g / 4) >> g % 4 * 2 & 0x03030303;
    return out;
  }
};

}  // namespace
}  // namespace llamacore
