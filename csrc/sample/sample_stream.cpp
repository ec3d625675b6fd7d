#include "sample/sample_stream.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace llamacore {
namespace {

void add_logprobs(SampledToken& sampled, std::span<const float> logits, size_t alternatives) {
  const float largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  const auto logprob = [&, total = largest + std::log(sum)](int32_t id) {
    return static_cast<float>(logits[id] - total);
  };
  sampled.logprob = logprob(sampled.token);

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const std::span best = std::span(ids).first(std::min(alternatives, ids.size()));
  std::ranges::partial_sort(ids, ids.begin() + std::ssize(best), {},
                            [&](int32_t id) { return std::pair(-logits[id], id); });
  for (const int32_t id : best) sampled.best.emplace_back(id, logprob(id));
}

}  // namespace

void SampleStream::sample(std::span<const float> logits, std::span<const float> own) {
  try {
    SampledToken sampled;
    sampled.token =
        sampler_.sample(logits, masks_.empty() ? std::string_view() : masks_.at(all_.size() - first_masked_));
    if (alternatives_) add_logprobs(sampled, own, *alternatives_);
    all_.push_back(std::move(sampled));
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
}

void SampleStream::sample_listed(std::span<const float> listed, size_t vocabulary) {
  try {
    all_.push_back({sampler_.sample(Shortlist(listed, vocabulary)), 0, {}});
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
}

void SampleStream::check() const {
  try {
    if (error_) std::rethrow_exception(error_);
  } catch (const NonFiniteLogits&) {
    fail<ModelFileError>("the model's logits hold a NaN or an infinity, so its weights are damaged. ",
                         "Download or convert it again");
  }
}

}  // namespace llamacore
