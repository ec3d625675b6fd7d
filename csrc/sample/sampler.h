// Turns logits into a token: bias, penalties, top-k, typical, top-p, min-p, temperature, draw.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

namespace llamacore {

// The defaults switch each stage off.
struct SamplerSettings {
  double temperature = 1;  // 0 is greedy
  int top_k = 0;
  double typical_p = 1;
  double top_p = 1;
  double min_p = 0;
  double repeat_penalty = 1;
  int repeat_last_n = 0;  // -1 is the whole history
  double presence_penalty = 0;
  double frequency_penalty = 0;
  std::vector<std::pair<int32_t, double>> logit_bias;
  uint64_t seed = 0;
  std::vector<int32_t> end_tokens;
};

struct NonFiniteLogits : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

// Draw n is a function of the seed and n alone.
class Sampler {
 public:
  Sampler(SamplerSettings settings, std::vector<int32_t> history);

  // What the next draw picks from.
  void probabilities(float* out, std::span<const float> logits);
  // Draws a token and adds it to the history.
  int32_t sample(std::span<const float> logits);

  bool ends(int32_t token) const;
  double seconds() const { return seconds_; }

 private:
  struct Candidate {
    int32_t id;
    float logit;
    double p = 0;
  };

  void filter(std::span<const float> logits);
  void adjust(std::span<const float> logits);
  void keep_top_k(size_t k);
  void keep_typical();
  void keep_top_p();
  void keep_min_p();
  void softmax(double temperature);
  float best_logit() const;

  SamplerSettings settings_;
  std::vector<int32_t> history_;
  uint64_t draws_ = 0;
  double seconds_ = 0;
  std::vector<float> logits_;
  std::vector<Candidate> candidates_;
};

}  // namespace llamacore
