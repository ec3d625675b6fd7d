// Quantizes a block whose columns count each on its own, by their importance.
#include "cpu/kernels/fit_search.h"

namespace llamacore {
namespace {

// Each value gets the nearest level.
template <Spacing Kind>
struct PlainRounding {
  static constexpr bool kChaotic = false;

  const Grid& grid;
  const F32* x;

  template <class Visitor>
  LLAMACORE_INLINE void round(F32 step, F32 base, const Visitor& visit) const {
    const F32 inverse = ratio(splat(1.0F), step);
    for (int i = 0; i < grid.sub; ++i) {
      const F32 wanted = Kind == Spacing::kFromBase ? x[i] - base : x[i];
      const F32 code = nearest_code<Kind>(grid, wanted * inverse);
      visit(i, code, 1.0F, wanted - step * code);
    }
  }
};

template <Spacing Kind>
class BlockFit {
  static constexpr float kGap = Kind == Spacing::kCurved ? 16 : 1;  // between codes, on average

 public:
  BlockFit(const Grid& grid, const F32* x, const float* weights) : grid_(grid), x_(x), weights_(weights) {
    Levels wanted[kMaxSubBlocks];
    for (int s = 0; s < subs(); ++s) wanted[s] = sub(s).search();
    if (subs() == 1) {
      block_.set_flat(wanted[0]);
    } else {
      block_.cover(grid, wanted);
      for (int s = 0; s < subs(); ++s) block_.choose_integers(grid, s, sub(s), wanted[s]);
    }
    refit();
  }

  // Rounds each value to a code. `drift` is the error so far in the row's product with the mean input.
  // That part of the error is the same for every token, so later columns lean against it.
  void write(QuantBlock* out, const Column* columns, F32& drift) const {
    block_.write(out, grid_);
    for (int s = 0, i = 0; s < subs(); ++s) {
      const F32 step = block_.d * block_.scales[s], base = block_.min * block_.mins[s];
      const F32 inverse = ratio(splat(1.0F), step);
      for (const int end = i + grid_.sub; i < end; ++i) {
        const F32 wanted = x_[i] - base, lean = clamp(drift * columns[i].feedback * inverse, -kGap, kGap);
        const F32 code = nearest_code<Kind>(grid_, wanted * inverse + lean);
        drift += (wanted - step * code) * columns[i].mean;
        write_code(out, i, code);
      }
    }
  }

 private:
  int subs() const { return grid_.values / grid_.sub; }
  PlainRounding<Kind> rounding(int s) const { return {grid_, x_ + s * grid_.sub}; }
  SubBlock<Kind, PlainRounding<Kind>> sub(int s) const {
    return {grid_, x_ + s * grid_.sub, weights_ + s * grid_.sub, rounding(s)};
  }

  void refit() {
    Sums sums;
    for (int s = 0; s < subs(); ++s) {
      const F32 v = block_.mins[s], base = block_.min * v;
      rounding(s).round(block_.d * block_.scales[s], base, [&](int j, F32 code, float /*v*/, F32 /*miss*/) {
        const int i = s * grid_.sub + j;
        const F32 u = block_.scales[s] * code;
        sums.add<Kind>(weights_[i], u, v, x_[i] - base - block_.d * u);
      });
    }
    block_.refit(sums);
  }

  const Grid& grid_;
  const F32* x_;
  const float* weights_;
  BlockScales<Kind> block_;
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
    with_spacing(grid,
                 [&]<Spacing Kind> { BlockFit<Kind>(grid, x, weights).write(out + first, columns, drift); });
    store(drifts + first, drift);
  }
}

}  // namespace llamacore
