#include "engine/draft_costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace llamacore {
namespace {

constexpr unsigned kFirstRounds = 16, kFirstPeriod = 4, kPeriod = 16;  // between two trials
constexpr int kMostSamples = 8;                                        // that an estimate averages
constexpr double kLeastGain = 1.05;    // a smaller one may be an error of the estimates
constexpr double kLargestError = 0.4;  // so that a round that the system interrupted counts for little

}  // namespace

int DraftCosts::best(double chance) const {
  int best = 0;
  double tokens = 1, cost = 0, best_rate = kLeastGain;
  for (int drafts = 1; drafts <= kMostHeadDrafts; ++drafts) {
    tokens += std::pow(chance, drafts), cost += steps_[drafts - 1];
    if (const double rate = tokens / std::exp(cost); rate > best_rate) best = drafts, best_rate = rate;
  }
  return best;
}

int DraftCosts::choose(double chance) {
  const int count = best(chance);
  if (count == 0) return 0;
  const unsigned period = ++rounds_ <= kFirstRounds ? kFirstPeriod : kPeriod;
  if (rounds_ % period != 0) return count;
  // A round without a draft loses the most, so it is tried the least.
  const bool fewer = count == kMostHeadDrafts || rounds_ / period % (count == 1 ? 4 : 2) == 0;
  return fewer ? count - 1 : count + 1;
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
