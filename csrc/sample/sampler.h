// Turns logits into a token: bias, penalties, DRY, top-k, typical, top-p, min-p, XTC, temperature, sample.
// Mirostat takes the place of the filters from top-k to XTC, and comes after the temperature.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "sample/dry.h"
#include "sample/mirostat.h"
#include "sample/shortlist.h"

namespace llamacore {

// The defaults switch each stage off.
struct SamplerSettings {
  double temperature = 1;  // 0 is greedy
  int top_k = 0;
  double typical_p = 1;
  double top_p = 1;
  double min_p = 0;
  double xtc_probability = 0;
  double xtc_threshold = 1;
  int mirostat = 0;  // the version, 1 or 2; it needs a temperature above 0
  double mirostat_tau = 0;
  double mirostat_eta = 0;
  double repeat_penalty = 1;
  int repeat_last_n = 0;  // -1 is the whole history
  double presence_penalty = 0;
  double frequency_penalty = 0;
  DrySettings dry;
  std::vector<std::pair<int32_t, double>> logit_bias;
  uint64_t seed = 0;
  std::vector<int32_t> end_tokens;
};

struct NonFiniteLogits : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

// The random numbers for token n are a function of the seed and n alone.
class Sampler {
 public:
  Sampler(SamplerSettings settings, std::vector<int32_t> history);

  // Each token's chance of being sampled next, with and without XTC. This changes no later token.
  void probabilities(float* out, std::span<const float> logits);
  // Samples a token and adds it to the history. Unless `allowed` is empty, the token has its bit set there.
  int32_t sample(std::span<const float> logits, std::string_view allowed = {}) {
    return sample(logits, allowed, nullptr);
  }
  // How many of the best runs of logits decide any token. Nothing if all may.
  std::optional<size_t> needed_runs() const { return needed_runs_; }
  // The same token as from all the logits, if the list has at least that many runs.
  int32_t sample(const Shortlist& list) { return sample(list.logits(), {}, &list); }

  bool ends(int32_t token) const;
  double seconds() const { return seconds_; }

 private:
  struct Candidate {
    int32_t id;
    float logit;
    double p = 0;
  };

  int32_t sample(std::span<const float> logits, std::string_view allowed, const Shortlist* list);
  void adjust(std::span<const float> logits, bool masked, const Shortlist* list);
  float& logit_of(int32_t token, const char* where);
  void penalize_seen();
  void count(int32_t token, int change);
  void keep_allowed(std::string_view allowed);
  void filter(bool exclude_top);
  void keep_top_k(size_t k);
  void keep_typical();
  void keep_top_p();
  void keep_min_p();
  void exclude_top_choices();
  void keep_mirostat_1();
  void keep_mirostat_2();
  void softmax(double temperature);
  float best_logit() const;

  SamplerSettings settings_;
  std::optional<size_t> needed_runs_;
  std::vector<int32_t> history_;
  // Each token in the penalties' window with its count, and where it stands in that list.
  std::vector<std::pair<int32_t, int>> counts_;
  std::unordered_map<int32_t, size_t> count_index_;
  ptrdiff_t counted_ = 0;  // how many tokens of the history
  std::optional<Dry> dry_;
  Mirostat mirostat_;
  uint64_t sampled_ = 0;
  double seconds_ = 0;
  std::span<const float> logits_;    // during a call: the caller's own, or `adjusted_`
  const Shortlist* list_ = nullptr;  // that they are from
  float unlisted_ = 0;               // stands in for the logits that it lacks
  std::vector<float> adjusted_;
  std::vector<Candidate> candidates_;
};

}  // namespace llamacore
