// Quantizes a block with error feedback: each value makes up for the errors of those before it.
//
// The feedback is inside the search, so each candidate scaling is judged by the codes that it really gives.
#include "cpu/kernels/fit_search.h"

namespace llamacore {
namespace {

// Σ factors[i] values[i] below `count`. It goes on to a multiple of four, where the factors must be zeros.
LLAMACORE_INLINE F32 carried(const float* factors, const F32* values, int count) {
  F32 sums[4] = {};
  for (int i = 0; i < count; i += 4) {
    LLAMACORE_UNROLL
    for (int k = 0; k < 4; ++k) sums[k] = fma(splat(factors[i + k]), values[i + k], sums[k]);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// With T x = x + carried(x), the misses of a sub-block are pulls + T(weights) - step T(codes) - base T(1).
template <Spacing Kind>
struct FeedbackRounding {
  static constexpr bool kChaotic = true;

  const Grid& grid;
  const float* factors;
  int stride;
  const F32* aims;    // pulls + T(weights)
  const float* ones;  // T(1)
  F32* codes;         // of the last rounding

  template <class Visitor>
  LLAMACORE_INLINE void round(F32 step, F32 base, const Visitor& visit) const {
    const F32 inverse = ratio(splat(1.0F), step);
    for (int i = 0; i < grid.sub; ++i) {
      const F32 wanted = Kind == Spacing::kFromBase ? aims[i] - base * ones[i] : aims[i];
      const F32 earlier = carried(factors + i * stride, codes, i);
      codes[i] = nearest_code<Kind>(grid, wanted * inverse - earlier);
      const F32 u = codes[i] + earlier;
      visit(i, u, ones[i], wanted - step * u);
    }
  }
};

// One block of kLanes rows. Its columns are counted from the block's start.
template <Spacing Kind>
class FeedbackFit {
 public:
  FeedbackFit(const Grid& grid, const FeedbackRun& run, int first, int lane)
      : grid_(grid), run_(run), first_(first), lane_(lane) {
    float top = 0;
    for (int i = 0; i < first; ++i) errors_[i] = load<F32>(run.values + i * kPanelRows + lane);
    for (int i = 0; i < grid.values; ++i) {
      const int at = (first + i) * kPanelRows + lane;
      x_[i] = load<F32>(run.values + at), codes_[i] = F32{};
      pulls_[i] = load<F32>(run.pulls + at) + carried(factors(i) - first, errors_, first);
      top = greater(run.variances[first + i], top);
    }
    for (int i = 0; i < grid.values; ++i) weights_[i] = run.variances[first + i] / top + 1e-9F;
  }

  void run(QuantBlock* out) {
    if (grid_.sub != grid_.values) cover();
    for (int s = 0; s < grid_.values / grid_.sub; ++s) round_sub_block(s);
    Sums sums;
    for (int i = 0; i < grid_.values; ++i) {
      us_[i] = block_.scales[i / grid_.sub] * codes_[i], vs_[i] = block_.mins[i / grid_.sub];
    }
    for (int i = 0; i < grid_.values; ++i)
      sums.add<Kind>(weights_[i], through(us_, i), Kind == Spacing::kFromBase ? through(vs_, i) : F32{},
                     misses_[i]);
    block_.refit(sums);
    block_.write(out, grid_);

    F32 cost = load<F32>(run_.costs + lane_);
    for (int i = 0; i < grid_.values; ++i) {
      write_code(out, i, codes_[i]);
      store(run_.values + (first_ + i) * kPanelRows + lane_, x_[i] - block_.d * us_[i] - block_.min * vs_[i]);
      cost += run_.variances[first_ + i] * misses_[i] * misses_[i];
    }
    store(run_.costs + lane_, cost);
  }

 private:
  template <int Index>
  F32* array() const {
    static_assert((Index + 1) * kMaxBlockValues * kLanes <= kFeedbackFloats);
    return reinterpret_cast<F32*>(run_.scratch) + Index * kMaxBlockValues;
  }
  const float* factors(int i) const { return run_.factors + (first_ + i) * run_.count + first_; }
  F32 through(const F32* values, int i) const { return values[i] + carried(factors(i), values, i); }

  // The values that would leave no miss in the `count` columns from `start` on, under these pulls.
  void find_ideal(F32* ideal, const F32* pulls, int start, int count) const {
    for (int i = 0; i < count; ++i) ideal[i] = F32{};
    for (int i = 0; i < count; ++i) ideal[i] = pulls[i] - carried(factors(start + i) + start, ideal, i);
    for (int i = 0; i < count; ++i) ideal[i] += x_[start + i];
  }

  // The later sub-blocks will still move, so the block's two scales go by their ranges, without a search.
  void cover() {
    F32* ideal = us_;  // which is not yet needed
    find_ideal(ideal, pulls_, 0, grid_.values);
    Levels wanted[kMaxSubBlocks];
    for (int s = 0; s < grid_.values / grid_.sub; ++s) {
      const Range range = Range::of<Kind>(grid_, ideal + s * grid_.sub);
      wanted[s] = Kind == Spacing::kFromBase
                      ? Levels{(range.high - range.low) / static_cast<float>(grid_.high_code), range.low}
                      : Levels{range.peak() / static_cast<float>(grid_.low_code)};
    }
    block_.cover(grid_, wanted);
  }

  void round_sub_block(int s) {
    constexpr int kMost = 32;
    const int start = s * grid_.sub;
    F32* errors = errors_ + first_;
    F32 aims[kMost] = {}, ideal[kMost];
    float ones[kMost];
    for (int i = 0; i < grid_.sub; ++i)
      aims[i] = pulls_[start + i] + carried(factors(start + i), errors, start);
    find_ideal(ideal, aims, start, grid_.sub);
    for (int i = 0; i < grid_.sub; ++i) {
      const float* own = factors(start + i) + start;
      aims[i] += x_[start + i] + carried(own, x_ + start, i);
      ones[i] = 1;
      for (int k = 0; k < i; ++k) ones[i] += own[k];
    }

    const FeedbackRounding<Kind> rounding{grid_, factors(start) + start, run_.count, aims,
                                          ones,  codes_ + start};
    const SubBlock<Kind, FeedbackRounding<Kind>> sub(grid_, ideal, weights_ + start, rounding);
    const Levels wanted = sub.search();
    grid_.sub == grid_.values ? block_.set_flat(wanted) : block_.choose_integers(grid_, s, sub, wanted);
    const F32 step = block_.d * block_.scales[s], base = block_.min * block_.mins[s];
    rounding.round(step, base, [&](int i, F32 /*u*/, float /*v*/, F32 miss) {
      misses_[start + i] = miss;
      errors[start + i] = x_[start + i] - base - step * codes_[start + i];
    });
  }

  const Grid& grid_;
  const FeedbackRun& run_;
  int first_, lane_;
  BlockScales<Kind> block_;
  float weights_[kMaxBlockValues];
  F32* errors_ = array<0>();  // from the start of the run
  F32 *x_ = array<1>(), *pulls_ = array<2>(), *codes_ = array<3>(), *misses_ = array<4>();
  F32 *us_ = array<5>(), *vs_ = array<6>();  // what multiplies the block's d, and its min
};

}  // namespace

void LLAMACORE_FLOAT_ISA::fit_with_feedback(QuantBlock* out, const Grid& grid, const FeedbackRun& run,
                                            int first) {
  for (int lane = 0; lane < kPanelRows; lane += kLanes)
    with_spacing(grid, [&]<Spacing Kind> { FeedbackFit<Kind>(grid, run, first, lane).run(out + lane); });
}

}  // namespace llamacore
