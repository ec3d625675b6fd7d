// The search for a block's scales and codes, by weighted least squares.
//
// Each lane is another row, so this reads as scalar code. It uses no fused multiply-add, and so gives the
// same bytes on every instruction set.
#pragma once

#include "cpu/kernels/entry_points.h"
#include "quant/block.h"

namespace llamacore {
namespace {

LLAMACORE_INLINE F32 magnitude(F32 x) { return as<F32>(as<U32>(x) & 0x7FFFFFFF); }
LLAMACORE_INLINE F32 ratio(F32 a, F32 b) { return b != 0.0F ? a / b : F32{}; }
LLAMACORE_INLINE F32 clamp(F32 x, float low, float high) {
  return lesser(greater(x, splat(low)), splat(high));
}
LLAMACORE_INLINE F32 nearest(F32 x, int low, int high) {
  return clamp(x, static_cast<float>(low), static_cast<float>(high)) + 0x1.8p23F - 0x1.8p23F;
}

// The nearest of kIq4Levels. A parabola on each side gives the place of every level to within half a place,
// which leaves two to choose from.
LLAMACORE_INLINE F32 nearest_iq4(F32 x) {
  x = clamp(x, -127, 113);
  const F32 place = clamp(7.9F + x * (0.0865F - 0.00019F * magnitude(x)), 0, 14);
  const U32 both = translate(kIq4Levels, as<U32>(__builtin_convertvector(place, I32) * 0x0101 + 1) << 16);
  const F32 low = to_floats(as<U32>(as<I32>(both) >> 24)),
            high = to_floats(as<U32>(as<I32>(both << 8) >> 24));
  return x - low < high - x ? low : high;
}

// How a grid's codes lie.
enum class Spacing : uint8_t { kAroundZero, kFromBase, kCurved };

struct Half {
  uint16_t bits[kLanes];
  F32 value;

  explicit Half(F32 x) {
    store_halves(reinterpret_cast<uint8_t*>(bits), clamp(x, -65504, 65504));
    value = load_halves(reinterpret_cast<const uint8_t*>(bits));
  }

  // For a scale. A subnormal one has few bits, so it rounds away from zero and keeps its codes in range.
  static Half scale(F32 x) {
    const F32 away = x > 0.0F ? x + 0x1p-25F : x < 0.0F ? x - 0x1p-25F : x;
    return Half(magnitude(x) < 0x1p-14F ? away : x);
  }
};

// The levels step * code + base, and their weighted squared error.
struct Levels {
  F32 step{}, base{};
  F32 error = splat(__builtin_inff());

  // Returns the lanes in which `other` was the better.
  I32 keep_better(const Levels& other) {
    const I32 better = other.error < error;
    step = better ? other.step : step;
    base = better ? other.base : base;
    error = better ? other.error : error;
    return better;
  }
};

// Weighted sums for the least-squares fit of a residual r by a * u + b * v.
struct Sums {
  F32 uu{}, uv{}, vv{}, ru{}, rv{}, rr{};

  // Leaves out rr.
  template <Spacing Kind>
  void add(float weight, F32 u, F32 v, F32 r) {
    const F32 wu = weight * u, wv = weight * v;
    uu += wu * u, ru += wu * r;
    if constexpr (Kind == Spacing::kFromBase) uv += wu * v, vv += wv * v, rv += wv * r;
  }

  // The best b, or the best for a = 0 where u and v cannot be told apart.
  F32 best_b() const {
    const F32 determinant = uu * vv - uv * uv;
    return determinant > 1e-4F * uu * vv ? (uu * rv - uv * ru) / determinant : ratio(rv, vv);
  }
  F32 best_a(F32 b) const { return ratio(ru - b * uv, uu); }
  F32 error(F32 a, F32 b) const {
    return rr + a * (a * uu + 2.0F * (b * uv - ru)) + b * (b * vv - 2.0F * rv);
  }
};

template <Spacing Kind>
LLAMACORE_INLINE F32 nearest_code(const Grid& grid, F32 x) {
  return Kind == Spacing::kCurved ? nearest_iq4(x) : nearest(x, grid.low_code, grid.high_code);
}

// What the levels of a sub-block must span. A nested format's base cannot be positive.
struct Range {
  F32 low, high;

  template <Spacing Kind>
  static Range of(const Grid& grid, const F32* x) {
    F32 least = x[0], most = x[0];
    for (int i = 1; i < grid.sub; ++i) least = lesser(least, x[i]), most = greater(most, x[i]);
    return {Kind == Spacing::kFromBase && grid.sub != grid.values ? lesser(least, F32{}) : least, most};
  }
  F32 peak() const { return high > -low ? high : low; }
};

// The values that share a scale. A Rounding says how they get their codes: its `round(step, base, visit)`
// calls visit(i, u, v, miss) for each. The miss is what counts as its error, and falls by u for each unit
// that the step grows, and by v for each of the base.
template <Spacing Kind, class Rounding>
class SubBlock {
  static constexpr bool kHasBase = Kind == Spacing::kFromBase;

 public:
  SubBlock(const Grid& grid, const F32* x, const float* weights, const Rounding& rounding)
      : grid_(grid), x_(x), weights_(weights), rounding_(rounding) {}

  Levels score(F32 step, F32 base) const {
    F32 error{};
    rounding_.round(step, base,
                    [&](int i, F32 /*u*/, float /*v*/, F32 miss) { error += weights_[i] * miss * miss; });
    return {step, base, error};
  }

  // The best real levels. Rounding makes the error jagged, so many starts are tried.
  Levels search() const {
    const Range range = Range::of<Kind>(grid_, x_);
    [[maybe_unused]] const F32 low = range.low, high = range.high, peak = range.peak();
    Levels best;
    if constexpr (kHasBase) {
      const auto top = static_cast<float>(grid_.high_code);
      constexpr float kCuts[] = {0, -0.3F, -0.6F, 0.25F, 0.5F};  // of the range's ends, in steps
      for (const float below : kCuts) {
        for (const float above : kCuts) {
          const F32 step = (high - low) / (top + below + above);
          best.keep_better(refit(step, low + below * step));
        }
      }
    } else if constexpr (Kind == Spacing::kCurved) {
      // The two sides differ, so each is tried with the peak anywhere from its last but one level to beyond.
      for (int i = 0; i < 16; ++i) {
        const float reach = 0.74F + 0.035F * static_cast<float>(i);
        best.keep_better(refit(peak / (reach * static_cast<float>(grid_.low_code)), F32{}));
        best.keep_better(refit(peak / (reach * static_cast<float>(grid_.high_code)), F32{}));
      }
    } else {
      // The peak lands near one end of the codes. The low end is the longer, and deserves more tries.
      const auto bottom = static_cast<float>(grid_.low_code), top = static_cast<float>(grid_.high_code);
      const float reach = 0.8F + 0.45F * __builtin_sqrtf(-bottom);
      best = refit(peak / bottom, F32{});
      for (int i = 0; i < 16; ++i)
        best.keep_better(refit(peak / (bottom - 0.8F + reach / 15 * static_cast<float>(i)), F32{}));
      // Where the peak matters less than another value, it may pay to clip it or to leave codes unused.
      constexpr float kFar[] = {0.7F, 1.15F, 1.22F, 1.3F, 1.4F, 1.55F};
      for (const float far : kFar) best.keep_better(refit(peak / (bottom * far), F32{}));
      for (int i = 0; i < 6 && top != -bottom; ++i)
        best.keep_better(refit(peak / (top + 0.6F - 0.25F * static_cast<float>(i)), F32{}));
    }
    best.keep_better(refit(best.step, best.base));
    return best;
  }

 private:
  bool nested() const { return grid_.sub != grid_.values; }

  // Rounds to these levels, and then moves the levels to suit those codes.
  Levels refit(F32 step, F32 base) const {
    Sums sums;
    rounding_.round(step, base, [&](int i, F32 u, float v, F32 miss) {
      const F32 wu = weights_[i] * u, wm = weights_[i] * miss;
      sums.uu += wu * u, sums.ru += wm * u, sums.rr += wm * miss;
      if constexpr (kHasBase) sums.vv += splat(weights_[i] * v * v), sums.uv += wu * v, sums.rv += wm * v;
    });
    F32 lift = kHasBase ? sums.best_b() : F32{};
    if (kHasBase && nested()) lift = lesser(lift, -base);
    const F32 widen = kHasBase ? greater(sums.best_a(lift), -step) : sums.best_a(lift);
    // Such codes would not be found again from the moved levels. The block's own refit moves them instead.
    if (Rounding::kChaotic && !nested()) return {step, base, sums.error(widen, lift)};
    return {step + widen, base + lift, sums.error(widen, lift)};
  }

  const Grid& grid_;
  const F32* x_;
  const float* weights_;
  Rounding rounding_;
};

// A value of sub-block s is d * scales[s] * code + min * mins[s].
template <Spacing Kind>
struct BlockScales {
  static constexpr bool kHasBase = Kind == Spacing::kFromBase;

  F32 d{}, min{}, scales[kMaxSubBlocks] = {}, mins[kMaxSubBlocks] = {};

  void set_flat(const Levels& wanted) {
    d = Half::scale(wanted.step).value, min = Half(wanted.base).value;
    scales[0] = mins[0] = splat(1.0F);
  }

  // Lets the integers of a nested format reach the levels that each sub-block wants.
  void cover(const Grid& grid, const Levels* wanted) {
    F32 widest{}, lowest{};
    for (int s = 0; s < grid.values / grid.sub; ++s) {
      widest = magnitude(wanted[s].step) > magnitude(widest) ? wanted[s].step : widest;
      lowest = lesser(lowest, wanted[s].base);
    }
    const auto end = static_cast<float>(kHasBase ? grid.high_scale : grid.low_scale);
    d = Half::scale(widest / end).value, min = Half::scale(-lowest / end).value;
  }

  // Tries the integer scales and minimums around the wanted levels, keeping their middle in place.
  template <class Rounding>
  void choose_integers(const Grid& grid, int s, const SubBlock<Kind, Rounding>& sub, const Levels& wanted) {
    constexpr int kScales = kHasBase ? 5 : 17, kMins = kHasBase ? 3 : 1;
    const auto nudge = [](int i) {
      return static_cast<float>(i % 2 == 0 ? i >> 1 : ~(i >> 1));
    };  // 0, -1, 1, ...
    const float middle = static_cast<float>(grid.high_code) / 2;
    Levels best;
    for (int i = 0; i < kScales; ++i) {
      const F32 scale = nearest(ratio(wanted.step, d) + nudge(i), grid.low_scale, grid.high_scale);
      const F32 base = wanted.base + (wanted.step - d * scale) * middle;
      for (int j = 0; j < kMins; ++j) {
        const F32 sub_min = nearest(ratio(base, min) + nudge(j), -grid.high_scale, 0);
        const I32 better = best.keep_better(sub.score(d * scale, min * sub_min));
        scales[s] = better ? scale : scales[s];
        mins[s] = better ? sub_min : mins[s];
      }
    }
  }

  // Refits the block's two scales to its integers: u goes with d, and v with min. Where one column far
  // outweighs the rest, as with the massive activations of a few layers, this is what makes that column
  // exact.
  void refit(const Sums& sums) {
    const F32 new_min = Half(min + sums.best_b()).value, new_d = Half(d + sums.best_a(new_min - min)).value;
    const I32 better = sums.error(new_d - d, new_min - min) < 0.0F;
    d = better ? new_d : d, min = better ? new_min : min;
  }

  void write(QuantBlock* out, const Grid& grid) const {
    const Half half_d(d), half_min(min);
    for (int lane = 0; lane < kLanes; ++lane) {
      out[lane].d = half_d.bits[lane], out[lane].min = half_min.bits[lane];
      for (int s = 0; s < grid.values / grid.sub; ++s) {
        out[lane].scales[s] = static_cast<int>(scales[s][lane]);
        out[lane].sub_mins[s] = static_cast<int>(-mins[s][lane]);
      }
    }
  }
};

LLAMACORE_INLINE void write_code(QuantBlock* out, int i, F32 code) {
  const I32 codes = __builtin_convertvector(code, I32);
  for (int lane = 0; lane < kLanes; ++lane) out[lane].codes[i] = codes[lane];
}

// Calls body<Kind>() for the grid's spacing.
template <class Body>
LLAMACORE_INLINE void with_spacing(const Grid& grid, const Body& body) {
  if (grid.low_code == 0) return body.template operator()<Spacing::kFromBase>();
  if (grid.curved) return body.template operator()<Spacing::kCurved>();
  body.template operator()<Spacing::kAroundZero>();
}

}  // namespace
}  // namespace llamacore
