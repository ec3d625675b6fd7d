#include "engine/draft_costs.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

namespace llamacore {
namespace {

constexpr unsigned kFirstRounds = 16, kFirstPeriod = 4, kPeriod = 16;  // between two trials
constexpr int kMostSamples = 8;                                        // that an estimate averages
constexpr double kLeastGain = 1.05;    // a smaller one may be an error of the estimates
constexpr double kLargestError = 0.4;  // so that a round that the system interrupted counts for little

}  // namespace

LeastChances DraftCosts::choose(double chance) {
  // Of a round with so many draft tokens.
  std::array<double, kMostHeadDrafts + 1> tokens{1}, cost{1};
  int best = 0;
  double rate = kLeastGain;
  for (int n = 1; n <= kMostHeadDrafts; ++n) {
    tokens[n] = 1 + chance * tokens[n - 1], cost[n] = cost[n - 1] * std::exp(steps_[n - 1]);
    if (tokens[n] / cost[n] > rate) best = n, rate = tokens[n] / cost[n];
  }
  LeastChances least;
  least.fill(std::numeric_limits<double>::infinity());
  const unsigned period = rounds_ < kFirstRounds ? kFirstPeriod : kPeriod;
  if (best > 0 && ++rounds_ % period == 0) {
    // A round without a draft loses the most, so it is tried the least.
    const bool fewer = best == kMostHeadDrafts || rounds_ / period % (best == 1 ? 4 : 2) == 0;
    std::fill_n(least.begin(), fewer ? best - 1 : best + 1, 0);
    return least;
  }
  // A draft token pays if it, alone or with some that follow, gives more than its time would at that rate.
  for (int n = 0; n < kMostHeadDrafts; ++n) {
    for (int end = n + 1; end <= kMostHeadDrafts; ++end)
      least[n] = std::min(least[n], rate * (cost[end] - cost[n]) / tokens[end - n - 1]);
  }
  return least;
}

// Only two rounds in a row are compared, since the load and the length of the text change over time.
void DraftCosts::record(int drafts, double seconds, int from, int to) {
  drafts = std::clamp(drafts, 0, kMostHeadDrafts);
  if (from == last_length_ && drafts != last_drafts_ && seconds > 0 && last_seconds_ > 0) {
    const int low = std::min(drafts, last_drafts_), count = std::abs(drafts - last_drafts_);
    const auto between = std::span(steps_).subspan(low, count);
    const double seen = std::log(drafts > last_drafts_ ? seconds / last_seconds_ : last_seconds_ / seconds);
    const double error =
        std::clamp(seen - std::reduce(between.begin(), between.end()), -kLargestError, kLargestError);
    for (int i = low; i < low + count; ++i) {
      samples_[i] = std::min(samples_[i] + 1, kMostSamples);
      steps_[i] = std::max(0.02, steps_[i] + error / count / (samples_[i] + 1));
    }
  }
  last_drafts_ = drafts, last_seconds_ = seconds, last_length_ = to;
}

}  // namespace llamacore
