// The search for a block's scales and codes, by weighted least squares.
//
// Each lane is another row, so this reads as scalar code. It uses no fused multiply-add, and so gives the
// same bytes on every instruction set.
#pragma once

#include <stdlib.h>
#include "cpu/kernels/vector.h"
#include "quant/block.h"

namespace llamacore {
namespace {

float knob(const char* n, float d) {
  const char* v = getenv(n);
  return v ? atof(v) : d;
}

LLAMACORE_INLINE F32 magnitude(F32 x) { return as<F32>(as<U32>(x) & 0x7FFFFFFF); }
LLAMACORE_INLINE F32 ratio(F32 a, F32 b) { return b != 0.0F ? a / b : F32{}; }
LLAMACORE_INLINE F32 clamp(F32 x, float low, float high) {
  return lesser(greater(x, splat(low)), splat(high));
}
LLAMACORE_INLINE F32 nearest(F32 x, int low, int high) {
  return clamp(x, static_cast<float>(low), static_cast<float>(high)) + 0x1.8p23F - 0x1.8p23F;
}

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
  F32 error(F32 a, F32 b) const { return rr + a * (a * uu + 2.0F * (b * uv - ru)) + b * (b * vv - 2.0F * rv); }
};

// The values that share a scale.
template <bool HasBase>
class SubBlock {
 public:
  SubBlock(const Grid& grid, const F32* x, const F32* weights) : grid_(grid), x_(x), weights_(weights) {}

  F32 code(int i, F32 inverse, F32 base) const {
    return nearest((HasBase ? x_[i] - base : x_[i]) * inverse, grid_.low_code, grid_.high_code);
  }

  Levels score(F32 step, F32 base) const {
    const F32 inverse = ratio(splat(1.0F), step);
    F32 error{};
    for (int i = 0; i < grid_.sub; ++i) {
      const F32 miss = (HasBase ? x_[i] - base : x_[i]) - step * code(i, inverse, base);
      error += weights_[i] * miss * miss;
    }
    return {step, base, error};
  }

  // The best real levels. Rounding makes the error jagged, so many starts are tried.
  Levels search() const {
    F32 low = x_[0], high = x_[0];
    for (int i = 1; i < grid_.sub; ++i) low = lesser(low, x_[i]), high = greater(high, x_[i]);
    Levels best;
    if constexpr (HasBase) {
      if (nested()) low = lesser(low, F32{});
      const auto top = static_cast<float>(grid_.high_code);
      constexpr float kCuts[] = {0, -0.3F, -0.6F, 0.25F, 0.5F};  // of the range's ends, in steps
      for (const float below : kCuts) {
        for (const float above : kCuts) {
          const F32 step = (high - low) / (top + below + above);
          best.keep_better(refit(step, low + below * step));
        }
      }
    } else {
      // The peak lands near one end of the codes. The low end is the longer, and deserves more tries.
      const F32 peak = high > -low ? high : low;
      const auto bottom = static_cast<float>(grid_.low_code), top = static_cast<float>(grid_.high_code);
      static const float far = knob("FAR", 0.8F); const float reach = 0.8F + 0.45F * __builtin_sqrtf(-bottom);
      best = refit(peak / bottom, F32{});
      for (int i = 0; i < 16; ++i)
        best.keep_better(refit(peak / (bottom - far + (reach + far - 0.8F) / 15 * static_cast<float>(i)), F32{}));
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
      const F32 c = code(i, inverse, base), miss = (HasBase ? x_[i] - base : x_[i]) - step * c;
      const F32 wc = weights_[i] * c, wm = weights_[i] * miss;
      sums.uu += wc * c, sums.ru += wm * c, sums.rr += wm * miss;
      if constexpr (HasBase) sums.vv += weights_[i], sums.uv += wc, sums.rv += wm;
    }
    F32 lift = HasBase ? sums.best_b() : F32{};
    if (HasBase && nested()) lift = lesser(lift, -base);  // a nested format's base cannot be positive
    const F32 widen = HasBase ? greater(sums.best_a(lift), -step) : sums.best_a(lift);
    return {step + widen, base + lift, sums.error(widen, lift)};
  }

  const Grid& grid_;
  const F32* x_;
  const F32* weights_;
};

template <bool HasBase>
class BlockFit {
 public:
  BlockFit(Block* out, const Grid& grid, const F32* x, const F32* weights)
      : out_(out), grid_(grid), x_(x), weights_(weights) {}

  void flat() {
    const Levels best = sub(0).search();
    d_ = Half::scale(best.step).value, min_ = Half(best.base).value;
    write_codes(0, splat(1.0F), splat(1.0F));
    write_scales();
  }

  void nested() {
    const int subs = grid_.values / grid_.sub;
    Levels wanted[kMaxSubBlocks];
    F32 widest{}, lowest{};
    for (int s = 0; s < subs; ++s) {
      wanted[s] = sub(s).search();
      widest = magnitude(wanted[s].step) > magnitude(widest) ? wanted[s].step : widest;
      lowest = lesser(lowest, wanted[s].base);
    }
    const auto end = static_cast<float>(HasBase ? grid_.high_scale : grid_.low_scale);
    d_ = Half::scale(widest / end).value, min_ = Half::scale(-lowest / end).value;
    for (int s = 0; s < subs; ++s) choose_integers(s, wanted[s]);
    write_scales();
  }

 private:
  SubBlock<HasBase> sub(int s) const { return {grid_, x_ + s * grid_.sub, weights_ + s * grid_.sub}; }

  // Tries the integer scales and minimums around the wanted levels, keeping their middle in place.
  void choose_integers(int s, const Levels& wanted) {
    static const int reach = knob("RE", 2);
    const float middle = static_cast<float>(grid_.high_code) / 2;
    const auto nudge = [](int i) { return static_cast<float>(i % 2 == 0 ? i / 2 : -(i + 1) / 2); };  // 0, -1, 1, ...
    Levels best;
    F32 best_scale{}, best_min{};
    for (int i = 0; i <= 2 * reach * (HasBase ? 1 : 2); ++i) {
      const F32 scale = nearest(ratio(wanted.step, d_) + nudge(i), grid_.low_scale, grid_.high_scale);
      const F32 base = wanted.base + (wanted.step - d_ * scale) * middle;
      for (int j = 0; j < (HasBase ? 3 : 1); ++j) {
        const F32 sub_min = nearest(ratio(-base, min_) + nudge(j), 0, grid_.high_scale);
        const I32 better = best.keep_better(sub(s).score(d_ * scale, -(min_ * sub_min)));
        best_scale = better ? scale : best_scale;
        best_min = better ? sub_min : best_min;
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      out_[lane].scales[s] = static_cast<int>(best_scale[lane]);
      out_[lane].sub_mins[s] = static_cast<int>(best_min[lane]);
    }
    write_codes(s, best_scale, -best_min);
  }

  // The sub-block's values are d_ * scale * code + min_ * v.
  void write_codes(int s, F32 scale, F32 v) {
    const F32 inverse = ratio(splat(1.0F), d_ * scale), base = min_ * v;
    const int size = grid_.sub;
    for (int i = 0; i < size; ++i) {
      const F32 code = sub(s).code(i, inverse, base), u = scale * code, w = weights_[s * size + i];
      const F32 miss = x_[s * size + i] - base - d_ * u;
      xx_ += w * x_[s * size + i] * x_[s * size + i];
      sums_.rr += w * miss * miss;
      sums_.uu += w * u * u, sums_.ru += w * miss * u;
      if constexpr (HasBase) sums_.uv += w * u * v, sums_.vv += w * v * v, sums_.rv += w * miss * v;
      const I32 codes = __builtin_convertvector(code, I32);
      for (int lane = 0; lane < kLanes; ++lane) out_[lane].codes[s * size + i] = codes[lane];
    }
  }

  // Refits the block's two scales to its integers. Where one column far outweighs the rest, as with the
  // massive activations of a few layers, this is what makes that column exact.
  void write_scales() const {
    static const float ub = knob("UB", 0);
    const F32 stretch = 1.0F + ub * clamp(ratio(sums_.rr, xx_), 0, 0.2F);
    const Half min((min_ + sums_.best_b()) * stretch);
    const Half d((d_ + sums_.best_a(min.value / stretch - min_)) * stretch);
    const I32 better = (sums_.error(d.value - d_, min.value - min_) < sums_.rr) | (splat(ub) > 0.0F);
    const Half final_d(better ? d.value : d_), final_min(better ? min.value : min_);
    for (int lane = 0; lane < kLanes; ++lane) out_[lane].d = final_d.bits[lane], out_[lane].min = final_min.bits[lane];
  }

  Block* out_;
  const Grid& grid_;
  const F32* x_;
  const F32* weights_;
  F32 d_{}, min_{}, xx_{};
  Sums sums_;
};

// How much each value's error counts.
void weigh_errors(F32* weights, const F32* x, const float* importance, int count) {
  static const float k1 = knob("K1", 0), k2 = knob("K2", 0), ip = knob("IP", 0);
  F32 squares{};
  float top = 0, mean = 0;
  for (int i = 0; i < count; ++i)
    squares += x[i] * x[i], top = greater(importance[i], top), mean += importance[i] / count;
  const F32 inverse = ratio(splat(static_cast<float>(count)), squares);
  for (int i = 0; i < count; ++i) {
    const F32 z2 = x[i] * x[i] * inverse;
    F32 z;
    for (int l = 0; l < kLanes; ++l) z[l] = __builtin_sqrtf(z2[l]);
    weights[i] = ((top > 0 ? (importance[i] + ip * mean) / top : 1) + 1e-9F) * (1.0F + k1 * z + k2 * z2);
  }
}

void fit(Block* out, const Grid& grid, const float* const* rows, const float* importance) {
  for (int first = 0; first < kPanelRows; first += kLanes) {
    F32 x[kMaxBlockValues], weights[kMaxBlockValues];
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < grid.values; ++i) x[i][lane] = rows[first + lane][i];
    }
    weigh_errors(weights, x, importance, grid.values);
    const auto run = [&](auto block) { grid.sub == grid.values ? block.flat() : block.nested(); };
    if (grid.low_code == 0) {
      run(BlockFit<true>(out + first, grid, x, weights));
    } else {
      run(BlockFit<false>(out + first, grid, x, weights));
    }
  }
}

}  // namespace
}  // namespace llamacore
