// The tokens that one request has sampled. It lives here, so that nothing is lost when a step is interrupted.
#pragma once

#include <exception>
#include <optional>

#include "sample/sampler.h"

namespace llamacore {

struct SampledToken {
  int32_t token = 0;
  // These are of the model's own distribution, and only filled in if asked for.
  float logprob = 0;
  std::vector<std::pair<int32_t, float>> best;
};

class SampleStream {
 public:
  // With `alternatives`, each token has its log-probability, and that many of the most likely tokens.
  SampleStream(Sampler sampler, std::optional<int> alternatives)
      : sampler_(std::move(sampler)), alternatives_(alternatives) {}

  // Constrains the next tokens, each by a bitmask over the vocabulary. No more may be sampled than these.
  void allow(std::vector<std::string> masks) { masks_ = std::move(masks), first_masked_ = all_.size(); }

  // A failure ends this stream alone, and is kept for `check`.
  void sample(std::span<const float> logits) { sample(logits, logits); }
  // The same from logits that the caller has made of the model's `own`.
  void sample(std::span<const float> logits, std::span<const float> own);
  // As in Sampler.
  std::optional<size_t> needed_runs() const {
    return alternatives_ || !masks_.empty() ? std::nullopt : sampler_.needed_runs();
  }
  // From the row that a Shortlist reads.
  void sample_listed(std::span<const float> listed, size_t vocabulary);
  void check() const;
  bool ended() const { return error_ || (!all_.empty() && sampler_.ends(all_.back().token)); }

  const std::vector<SampledToken>& all() const { return all_; }
  double seconds() const { return sampler_.seconds(); }

 private:
  Sampler sampler_;
  std::optional<int> alternatives_;
  std::vector<SampledToken> all_;
  std::vector<std::string> masks_;
  size_t first_masked_ = 0;
  std::exception_ptr error_;
};

}  // namespace llamacore
