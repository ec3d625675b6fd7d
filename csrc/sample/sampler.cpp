#include "sample/sampler.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>
#include <set>

#include "base/error.h"
#include "base/float_mode.h"

namespace llamacore {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr size_t kRun = 32;  // of logits

// A total order, so that no result depends on how the standard library sorts.
constexpr auto kBetter = [](const auto& a, const auto& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
};

// SplitMix64's finalizer.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

double uniform(uint64_t seed, uint64_t index) {
  return static_cast<double>(mix(mix(seed) + (index + 1) * 0x9E3779B97F4A7C15) >> 11) * 0x1p-53;
}

// A finite setting never makes a finite logit infinite.
float to_logit(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::isinf(value) ? value : std::clamp(value, -kLargest, kLargest));
}

void check_finite(std::span<const float> logits) {
  int bad = 0;
  for (const float logit : logits) bad |= logit < kInfinity ? 0 : 1;
  if (bad != 0) throw NonFiniteLogits("the logits hold a NaN or +inf");
}

// A NaN counts as above.
bool any_above(std::span<const float, kRun> logits, float floor) {
  int below = -1;
  for (const float logit : logits) below &= logit <= floor ? -1 : 0;
  return below == 0;
}

bool penalizes(const SamplerSettings& s) {
  return s.repeat_penalty != 1 || s.presence_penalty != 0 || s.frequency_penalty != 0;
}

// Each run in which a logit is lowered may make way for one more.
std::optional<size_t> count_needed_runs(const SamplerSettings& s) {
  const int best = !(s.temperature > 0) && s.typical_p >= 1 && s.xtc_probability == 0 ? 1 : s.top_k;
  const int penalized = penalizes(s) ? s.repeat_last_n : 0;
  const bool raises = s.repeat_penalty < 1 || s.presence_penalty < 0 || s.frequency_penalty < 0;
  if (raises || s.dry.multiplier > 0 || s.mirostat != 0 || best <= 0 || penalized < 0) return {};
  std::set<int32_t> biased;
  for (const auto& [token, bias] : s.logit_bias) {
    if (bias > 0) return {};
    biased.insert(token / Shortlist::kRun);
  }
  return biased.size() + best + penalized;
}

}  // namespace

Sampler::Sampler(SamplerSettings settings, std::vector<int32_t> history)
    : settings_(std::move(settings)),
      needed_runs_(count_needed_runs(settings_)),
      history_(std::move(history)),
      mirostat_(settings_.mirostat_tau, settings_.mirostat_eta) {
  if (settings_.dry.multiplier > 0) dry_.emplace(settings_.dry);
}

bool Sampler::ends(int32_t token) const {
  return std::ranges::find(settings_.end_tokens, token) != settings_.end_tokens.end();
}

// Logits that nothing changes are not copied, and are checked in the pass that `keep_top_k` makes anyway.
void Sampler::adjust(std::span<const float> logits, bool masked, const Shortlist* list) {
  logits_ = logits, list_ = list, unlisted_ = 0;
  if (!masked && settings_.logit_bias.empty() && !penalizes(settings_) && !dry_) return;
  check_finite(logits);
  adjusted_.assign(logits.begin(), logits.end());
  logits_ = adjusted_;
  for (const auto& [token, bias] : settings_.logit_bias) {
    float& logit = logit_of(token, "logit_bias");
    logit = to_logit(logit + bias);
  }
  penalize_seen();
  if (!dry_) return;
  for (const auto& [token, penalty] : dry_->penalties(history_)) {
    float& logit = logit_of(token, "the history");
    logit = to_logit(logit - penalty);
  }
}

float& Sampler::logit_of(int32_t token, const char* where) {
  const size_t vocabulary = list_ != nullptr ? list_->vocabulary() : logits_.size();
  if (token < 0 || std::cmp_greater_equal(token, vocabulary))
    fail<std::invalid_argument>("the token id ", token, " in ", where, " is outside the vocabulary of ",
                                vocabulary);
  const ptrdiff_t place = list_ != nullptr ? list_->place_of(token) : token;
  return place < 0 ? unlisted_ : adjusted_[place];
}

void Sampler::penalize_seen() {
  const SamplerSettings& s = settings_;
  if (!penalizes(s)) return;
  for (; counted_ < std::ssize(history_); ++counted_) {
    count(history_[counted_], 1);
    if (s.repeat_last_n >= 0 && counted_ >= s.repeat_last_n) count(history_[counted_ - s.repeat_last_n], -1);
  }
  for (const auto& [token, times] : counts_) {
    float& logit = logit_of(token, "the history");
    const double scaled = logit > 0 ? logit / s.repeat_penalty : logit * s.repeat_penalty;
    logit = to_logit(scaled - static_cast<double>(times) * s.frequency_penalty - s.presence_penalty);
  }
}

void Sampler::count(int32_t token, int change) {
  const auto [found, is_new] = count_index_.try_emplace(token, counts_.size());
  if (is_new) counts_.emplace_back(token, 0);
  const size_t index = found->second;
  counts_[index].second += change;
  if (counts_[index].second != 0) return;
  counts_[index] = counts_.back();
  count_index_[counts_[index].first] = index;
  counts_.pop_back();
  count_index_.erase(token);
}

void Sampler::keep_allowed(std::string_view allowed) {
  for (size_t id = 0; id < logits_.size(); ++id) {
    if (id / 8 >= allowed.size() || (allowed[id / 8] >> id % 8 & 1) == 0) adjusted_[id] = -kInfinity;
  }
}

// One pass. Most logits fall below the k-th best so far, and are passed over in runs.
void Sampler::keep_top_k(size_t k) {
  const auto trim = [&] {
    std::ranges::nth_element(candidates_, candidates_.begin() + static_cast<ptrdiff_t>(k - 1), kBetter);
    candidates_.resize(k);
  };
  candidates_.clear();
  float floor = -kInfinity;
  for (size_t first = 0; first < logits_.size(); first += kRun) {
    const size_t end = std::min(first + kRun, logits_.size());
    if (end - first == kRun && !any_above(logits_.subspan(first).first<kRun>(), floor)) continue;
    if (logits_.data() != adjusted_.data()) check_finite(logits_.subspan(first, end - first));
    for (size_t id = first; id < end; ++id) {
      if (logits_[id] <= floor) continue;
      candidates_.push_back({static_cast<int32_t>(id), logits_[id]});
      if (candidates_.size() == 2 * k) {
        trim();
        floor = candidates_.back().logit;
      }
    }
  }
  if (candidates_.empty()) fail<std::invalid_argument>("no token can be sampled: every logit is -inf");
  if (candidates_.size() > k) trim();
  if (k < logits_.size()) std::ranges::sort(candidates_, kBetter);
}

float Sampler::best_logit() const { return std::ranges::max(candidates_, {}, &Candidate::logit).logit; }

void Sampler::softmax(double temperature) {
  const double best = best_logit();
  double sum = 0;
  for (Candidate& c : candidates_) sum += c.p = std::exp((c.logit - best) / temperature);
  for (Candidate& c : candidates_) c.p /= sum;
}

// The tokens whose surprise is nearest to the entropy, until they hold more than typical_p.
void Sampler::keep_typical() {
  softmax(1);
  double mean_logit = 0;  // surprise minus entropy is this minus the token's logit
  const double best = best_logit();
  for (const Candidate& c : candidates_) mean_logit += c.p * (c.logit - best);
  std::ranges::sort(candidates_, {}, [&](const Candidate& c) {
    return std::pair(std::abs(c.logit - best - mean_logit), c.id);
  });
  size_t kept = 0;
  for (double sum = 0; kept < candidates_.size() && sum <= settings_.typical_p;) sum += candidates_[kept++].p;
  candidates_.resize(kept);
}

// The fewest best tokens that hold at least top_p. Sorts only as far as it has to read.
void Sampler::keep_top_p() {
  softmax(1);
  auto kept = candidates_.begin();
  auto sorted = kept;
  double sum = 0;
  do {
    if (kept == sorted) {
      sorted += std::min(candidates_.end() - kept, 64 + 3 * (kept - candidates_.begin()));
      std::nth_element(kept, sorted, candidates_.end(), kBetter);
      std::sort(kept, sorted, kBetter);
    }
    sum += kept++->p;
  } while (kept != candidates_.end() && sum < settings_.top_p);
  candidates_.erase(kept, candidates_.end());
}

void Sampler::keep_min_p() {
  const double best = best_logit(), gap = std::log(settings_.min_p);
  std::erase_if(candidates_, [&](const Candidate& c) { return c.logit - best < gap; });
}

// XTC: of the tokens that reach the threshold, only the least likely stays.
void Sampler::exclude_top_choices() {
  softmax(1);
  std::optional<Candidate> last;
  for (const Candidate& c : candidates_) {
    if (c.p >= settings_.xtc_threshold && (!last || kBetter(*last, c))) last = c;
  }
  if (last) std::erase_if(candidates_, [stays = *last](const Candidate& c) { return kBetter(c, stays); });
}

void Sampler::keep_mirostat_1() {
  keep_top_k(Mirostat::kFitted);
  std::ranges::sort(candidates_, kBetter);
  std::vector<float> best(candidates_.size());
  std::ranges::transform(candidates_, best.begin(), &Candidate::logit);
  keep_top_k(mirostat_.top_k(best, settings_.temperature, logits_.size()));
}

void Sampler::keep_mirostat_2() {
  keep_top_k(logits_.size());
  softmax(settings_.temperature);
  const int32_t best = std::ranges::min(candidates_, kBetter).id;
  const double least = mirostat_.least_probability();
  std::erase_if(candidates_, [&](const Candidate& c) { return c.p < least && c.id != best; });
}

// From the adjusted logits to the candidates and their probabilities.
void Sampler::filter(bool exclude_top) {
  const SamplerSettings& s = settings_;
  const bool greedy = !(s.temperature > 0);
  if (greedy || s.mirostat == 0) {
    // Typical sampling and XTC may drop the best token, so greedy can skip the filters only without them.
    const size_t k = s.top_k > 0 ? s.top_k : logits_.size();
    keep_top_k(greedy && s.typical_p >= 1 && !exclude_top ? 1 : k);
    if (s.typical_p < 1) keep_typical();
    if (s.top_p < 1) keep_top_p();
    if (s.min_p > 0) keep_min_p();
    if (exclude_top) exclude_top_choices();
  } else if (s.mirostat == 1) {
    keep_mirostat_1();
  } else {
    keep_mirostat_2();
  }
  if (greedy) candidates_ = {std::ranges::min(candidates_, kBetter)};
  softmax(greedy ? 1 : s.temperature);
}

void Sampler::probabilities(float* out, std::span<const float> logits) {
  const FloatMode mode;
  adjust(logits, false, nullptr);
  std::fill_n(out, logits.size(), 0.0F);
  for (const bool exclude_top : {false, true}) {
    const double chance = exclude_top ? settings_.xtc_probability : 1 - settings_.xtc_probability;
    if (chance == 0) continue;
    filter(exclude_top);
    for (const Candidate& c : candidates_) out[c.id] = static_cast<float>(out[c.id] + chance * c.p);
  }
}

int32_t Sampler::sample(std::span<const float> logits, std::string_view allowed, const Shortlist* list) {
  const auto start = std::chrono::steady_clock::now();
  const FloatMode mode;
  adjust(logits, !allowed.empty(), list);
  if (!allowed.empty()) keep_allowed(allowed);
  // XTC's coins come from the far end of the seed's sequence, so that they shift no other random number.
  filter(uniform(settings_.seed, ~sampled_) < settings_.xtc_probability);
  double left = uniform(settings_.seed, sampled_++);
  Candidate sampled = candidates_.front();
  for (const Candidate& c : candidates_) {
    if (c.p > 0) sampled = c;  // rounding may leave a little over at the end
    left -= c.p;
    if (left < 0) break;
  }
  if (settings_.mirostat != 0) mirostat_.observe(sampled.p);
  history_.push_back(list != nullptr ? list->token_at(sampled.id) : sampled.id);
  seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return history_.back();
}

}  // namespace llamacore
