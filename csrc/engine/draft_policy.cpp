#include "engine/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace llamacore {
namespace {

constexpr double kTryDecay = 0.97, kTokenDecay = 0.99;
constexpr double kPriorTries = 2;  // what the rate of all drafts counts for among those of one margin
constexpr int kLongestPause = 32;
constexpr int kBandIds = 16384;
// Choosing among all ids costs about as much time as missing this share of the tokens.
constexpr double kVocabularyCost = 0.25;

}  // namespace

void DraftPolicy::Tally::add(bool hit) {
  hits = kTryDecay * hits + (hit ? 1 : 0), tries = kTryDecay * tries + 1;
}

int DraftPolicy::worthwhile(double least_chance) const {
  int count = 0;
  while (count < kMostHeadDrafts && std::pow(chance(), count + 1) >= least_chance) ++count;
  return count;
}

int DraftPolicy::begin(int most, double least_chance, DraftCosts* costs) {
  offers_.clear(), reached_ = 1, verified_ = 0;
  least_.fill(least_chance);
  if (timed_ && costs != nullptr) least_ = costs->choose(chance());
  int count = chance() >= least_[0] ? kMostHeadDrafts : 0;
  if (count == 0 && ++paused_ > pause_) count = 1, least_[0] = std::min(least_[0], least_chance);
  if (accepted == 0) count = std::min(count, 1);  // until the head has shown that it can be right
  count = std::clamp(most, 0, count);
  open_ = count > 0;
  return count;
}

bool DraftPolicy::offer(int32_t token, float margin) {
  const int level = static_cast<int>(std::ranges::count_if(kMargins, [=](float m) { return margin >= m; }));
  offers_.push_back({token, level});
  const Tally& alike = by_level_[level];
  reached_ *= (alike.hits + kPriorTries * chance()) / (alike.tries + kPriorTries);
  if (reached_ < least_.at(verified_)) return false;
  ++verified_;
  return verified_ < kMostHeadDrafts && reached_ * chance() >= least_[verified_];
}

void DraftPolicy::learn(int drafts, int right, int32_t next) {
  // Tokens that a constraint has ruled out cost no time in the pass, and do not count.
  const int offered = drafts < verified_ ? drafts : static_cast<int>(offers_.size());
  if (!std::exchange(open_, false) || std::max(drafts, offered) == 0) return;
  drafted += std::max(drafts, offered), accepted += right;
  // The sample also shows whether a token that was not worth verifying would have been right.
  if (right == drafts && drafts < offered) right += offers_[drafts++].token == next ? 1 : 0;
  // A hit after a pause may be the start of an easier text, so the misses before it count for less.
  const bool probed = std::exchange(paused_, 0) > 0;
  if (probed && right > 0) all_.hits /= 2, all_.tries /= 2;
  for (int i = 0; i < std::min(right + 1, drafts); ++i) {
    all_.add(i < right);
    if (i < offered) by_level_[offers_[i].level].add(i < right);
  }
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
