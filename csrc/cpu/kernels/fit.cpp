// The search for a block's scales and codes, by weighted least squares.
//
// Each lane is another row, so this reads as scalar code. It uses no fused multiply-add, and so gives the
// same bytes on every instruction set.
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

// The values that share a scale.
template <Spacing Kind>
class SubBlock {
  static constexpr bool kHasBase = Kind == Spacing::kFromBase;

 public:
  SubBlock(const Grid& grid, const F32* x, const float* weights) : grid_(grid), x_(x), weights_(weights) {}

  F32 round(F32 x) const {
    return Kind == Spacing::kCurved ? nearest_iq4(x) : nearest(x, grid_.low_code, grid_.high_code);
  }
  F32 code(int i, F32 inverse, F32 base) const { return round((kHasBase ? x_[i] - base : x_[i]) * inverse); }

  Levels score(F32 step, F32 base) const {
    const F32 inverse = ratio(splat(1.0F), step);
    F32 error{};
    for (int i = 0; i < grid_.sub; ++i) {
      const F32 miss = (kHasBase ? x_[i] - base : x_[i]) - step * code(i, inverse, base);
      error += weights_[i] * miss * miss;
    }
    return {step, base, error};
  }

  // The best real levels. Rounding makes the error jagged, so many starts are tried.
  Levels search() const {
    F32 low = x_[0], high = x_[0];
    for (int i = 1; i < grid_.sub; ++i) low = lesser(low, x_[i]), high = greater(high, x_[i]);
    Levels best;
    if constexpr (kHasBase) {
      if (nested()) low = lesser(low, F32{});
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
      const F32 peak = high > -low ? high : low;
      for (int i = 0; i < 16; ++i) {
        const float reach = 0.74F + 0.035F * static_cast<float>(i);
        best.keep_better(refit(peak / (reach * static_cast<float>(grid_.low_code)), F32{}));
        best.keep_better(refit(peak / (reach * static_cast<float>(grid_.high_code)), F32{}));
      }
    } else {
      // The peak lands near one end of the codes. The low end is the longer, and deserves more tries.
      const F32 peak = high > -low ? high : low;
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
    const F32 inverse = ratio(splat(1.0F), step);
    Sums sums;  // u is the code, and v is 1
    for (int i = 0; i < grid_.sub; ++i) {
      const F32 c = code(i, inverse, base), miss = (kHasBase ? x_[i] - base : x_[i]) - step * c;
      const F32 wc = weights_[i] * c, wm = weights_[i] * miss;
      sums.uu += wc * c, sums.ru += wm * c, sums.rr += wm * miss;
      if constexpr (kHasBase) sums.vv += splat(weights_[i]), sums.uv += wc, sums.rv += wm;
    }
    F32 lift = kHasBase ? sums.best_b() : F32{};
    if (kHasBase && nested()) lift = lesser(lift, -base);  // a nested format's base cannot be positive
    const F32 widen = kHasBase ? greater(sums.best_a(lift), -step) : sums.best_a(lift);
    return {step + widen, base + lift, sums.error(widen, lift)};
  }

  const Grid& grid_;
  const F32* x_;
  const float* weights_;
};

template <Spacing Kind>
class BlockFit {
  static constexpr bool kHasBase = Kind == Spacing::kFromBase;
  static constexpr float kGap = Kind == Spacing::kCurved ? 16 : 1;  // between codes, on average

 public:
  BlockFit(const Grid& grid, const F32* x, const float* weights) : grid_(grid), x_(x), weights_(weights) {
    if (subs() == 1) {
      const Levels best = sub(0).search();
      d_ = Half::scale(best.step).value, min_ = Half(best.base).value;
      scales_[0] = mins_[0] = splat(1.0F);
    } else {
      choose_nested();
    }
    refit();
  }

  // Rounds each value to a code. `drift` is the error so far in the row's product with the mean input.
  // That part of the error is the same for every token, so later columns lean against it.
  void write(QuantBlock* out, const Column* columns, F32& drift) const {
    const Half d(d_), min(min_);
    for (int lane = 0; lane < kLanes; ++lane) out[lane].d = d.bits[lane], out[lane].min = min.bits[lane];
    for (int s = 0, i = 0; s < subs(); ++s) {
      const F32 step = d_ * scales_[s], base = min_ * mins_[s], inverse = ratio(splat(1.0F), step);
      for (int lane = 0; lane < kLanes; ++lane) {
        out[lane].scales[s] = static_cast<int>(scales_[s][lane]);
        out[lane].sub_mins[s] = static_cast<int>(-mins_[s][lane]);
      }
      for (const int end = i + grid_.sub; i < end; ++i) {
        const F32 wanted = x_[i] - base, lean = clamp(drift * columns[i].feedback * inverse, -kGap, kGap);
        const F32 code = sub(s).round(wanted * inverse + lean);
        drift += (wanted - step * code) * columns[i].mean;
        const I32 codes = __builtin_convertvector(code, I32);
        for (int lane = 0; lane < kLanes; ++lane) out[lane].codes[i] = codes[lane];
      }
    }
  }

 private:
  int subs() const { return grid_.values / grid_.sub; }
  SubBlock<Kind> sub(int s) const { return {grid_, x_ + s * grid_.sub, weights_ + s * grid_.sub}; }

  void choose_nested() {
    Levels wanted[kMaxSubBlocks];
    F32 widest{}, lowest{};
    for (int s = 0; s < subs(); ++s) {
      wanted[s] = sub(s).search();
      widest = magnitude(wanted[s].step) > magnitude(widest) ? wanted[s].step : widest;
      lowest = lesser(lowest, wanted[s].base);
    }
    const auto end = static_cast<float>(kHasBase ? grid_.high_scale : grid_.low_scale);
    d_ = Half::scale(widest / end).value, min_ = Half::scale(-lowest / end).value;
    for (int s = 0; s < subs(); ++s) choose_integers(s, wanted[s]);
  }

  // Tries the integer scales and minimums around the wanted levels, keeping their middle in place.
  void choose_integers(int s, const Levels& wanted) {
    constexpr int kScales = kHasBase ? 5 : 17, kMins = kHasBase ? 3 : 1;
    const auto nudge = [](int i) {
      return static_cast<float>(i % 2 == 0 ? i >> 1 : ~(i >> 1));
    };  // 0, -1, 1, ...
    const float middle = static_cast<float>(grid_.high_code) / 2;
    Levels best;
    for (int i = 0; i < kScales; ++i) {
      const F32 scale = nearest(ratio(wanted.step, d_) + nudge(i), grid_.low_scale, grid_.high_scale);
      const F32 base = wanted.base + (wanted.step - d_ * scale) * middle;
      for (int j = 0; j < kMins; ++j) {
        const F32 min = nearest(ratio(base, min_) + nudge(j), -grid_.high_scale, 0);
        const I32 better = best.keep_better(sub(s).score(d_ * scale, min_ * min));
        scales_[s] = better ? scale : scales_[s];
        mins_[s] = better ? min : mins_[s];
      }
    }
  }

  // Refits the block's two scales to its integers. Where one column far outweighs the rest, as with the
  // massive activations of a few layers, this is what makes that column exact.
  void refit() {
    Sums sums;
    for (int s = 0, i = 0; s < subs(); ++s) {
      const F32 v = mins_[s], base = min_ * v, inverse = ratio(splat(1.0F), d_ * scales_[s]);
      for (int j = 0; j < grid_.sub; ++j, ++i) {
        const F32 u = scales_[s] * sub(s).code(j, inverse, base), miss = x_[i] - base - d_ * u;
        const F32 wu = weights_[i] * u, wv = weights_[i] * v;
        sums.uu += wu * u, sums.ru += wu * miss;
        if constexpr (kHasBase) sums.uv += wu * v, sums.vv += wv * v, sums.rv += wv * miss;
      }
    }
    const F32 min = Half(min_ + sums.best_b()).value, d = Half(d_ + sums.best_a(min - min_)).value;
    const I32 better = sums.error(d - d_, min - min_) < 0.0F;
    d_ = better ? d : d_, min_ = better ? min : min_;
  }

  const Grid& grid_;
  const F32* x_;
  const float* weights_;
  // A value is d_ * scales_[s] * code + min_ * mins_[s].
  F32 d_{}, min_{}, scales_[kMaxSubBlocks] = {}, mins_[kMaxSubBlocks] = {};
};

}  // namespace

void LLAMACORE_FLOAT_ISA::fit(QuantBlock* out, const Grid& grid, const float* const* rows,
                              const Column* columns, float* drifts) {
  float weights[kMaxBlockValues], top = 0;
  for (int i = 0; i < grid.values; ++i) top = greater(columns[i].variance, top);
  for (int i = 0; i < grid.values; ++i) weights[i] = (top > 0 ? columns[i].variance / top : 1) + 1e-9F;

  for (int first = 0; first < kPanelRows; first += kLanes) {
    F32 x[kMaxBlockValues], drift = load<F32>(drifts + first);
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < grid.values; ++i) x[i][lane] = rows[first + lane][i];
    }
    if (grid.low_code == 0) {
      BlockFit<Spacing::kFromBase>(grid, x, weights).write(out + first, columns, drift);
    } else if (grid.curved) {
      BlockFit<Spacing::kCurved>(grid, x, weights).write(out + first, columns, drift);
    } else {
      BlockFit<Spacing::kAroundZero>(grid, x, weights).write(out + first, columns, drift);
    }
    store(drifts + first, drift);
  }
}

}  // namespace llamacore
