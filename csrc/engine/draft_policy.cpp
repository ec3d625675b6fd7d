#include "engine/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace llamacore {
namespace {

constexpr double kTryDecay = 0.97, kTokenDecay = 0.99;
constexpr int kLongestPause = 32;
constexpr int kBandIds = 16384;
// Choosing among all ids costs about as much time as missing this share of the tokens.
constexpr double kVocabularyCost = 0.25;

}  // namespace

int DraftPolicy::worthwhile(double least_chance) const {
  int count = 0;
  while (count < kMostHeadDrafts && std::pow(hits_ / tries_, count + 1) >= least_chance) ++count;
  return count;
}

int DraftPolicy::begin(int most, double least_chance, DraftCosts* costs) {
  const bool by_costs = timed_ && costs != nullptr;
  int count = by_costs ? costs->choose(hits_ / tries_) : worthwhile(least_chance);
  if (count == 0 && ++paused_ > pause_) count = 1;
  if (accepted == 0) count = std::min(count, 1);  // until the head has shown that it can be right
  count = std::clamp(most, 0, count);
  open_ = count > 0;
  return count;
}

void DraftPolicy::learn(int drafts, int right) {
  if (!std::exchange(open_, false) || drafts == 0) return;
  drafted += drafts, accepted += right;
  // A hit after a pause may be the start of an easier text, so the misses before it count for less.
  const bool probed = std::exchange(paused_, 0) > 0;
  if (probed && right > 0) hits_ /= 2, tries_ /= 2;
  for (int i = 0; i < std::min(right + 1, drafts); ++i)
    hits_ = kTryDecay * hits_ + (i < right ? 1 : 0), tries_ = kTryDecay * tries_ + 1;
  if (probed) pause_ = right > 0 ? kFirstPause : std::min(2 * pause_, kLongestPause);
}

void DraftPolicy::observe(std::span<const int32_t> tokens) {
  for (const int32_t token : tokens) {
    const size_t band = token / kBandIds;
    if (band >= bands_.size()) bands_.resize(band + 1);
    for (double& weight : bands_) weight *= kTokenDecay;
    bands_[band] += 1;
  }
}

int DraftPolicy::vocabulary(int vocab_size) const {
  const double all = std::reduce(bands_.begin(), bands_.end());
  int best = vocab_size;
  double covered = 0, best_gain = 1 - kVocabularyCost;
  for (int ids = kBandIds; const double weight : bands_) {
    covered += weight / all;
    const double gain = covered - kVocabularyCost * ids / vocab_size;
    if (ids < vocab_size && gain > best_gain) best = ids, best_gain = gain;
    ids += kBandIds;
  }
  return best;
}

}  // namespace llamacore
