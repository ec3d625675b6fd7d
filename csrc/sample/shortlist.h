// The part of a row of logits that has its best tokens. A GPU picks it, so that the host need not get them
// all.
//
// The row is cut into runs, which rank by their largest logit, and then by their place. The best n tokens
// always lie in the best n runs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace llamacore {

class Shortlist {
 public:
  static constexpr int kRun = 128;  // logits. The last run is filled up with -inf.
  static constexpr int kListedRun = 1 + kRun;

  // `listed` has the runs in any order, each after its number.
  Shortlist(std::span<const float> listed, size_t vocabulary) : vocabulary_(vocabulary) {
    std::vector<const float*> runs;
    for (size_t at = 0; at < listed.size(); at += kListedRun) runs.push_back(&listed[at]);
    std::ranges::sort(runs, {}, [](const float* run) { return *run; });
    logits_.reserve(listed.size());
    for (const float* run : runs) {
      runs_.push_back(static_cast<int32_t>(*run));
      logits_.insert(logits_.end(), run + 1, run + kListedRun);
    }
  }

  size_t vocabulary() const { return vocabulary_; }
  // In the order of their tokens.
  std::span<const float> logits() const { return logits_; }
  int32_t token_at(int32_t place) const { return runs_[place / kRun] * kRun + place % kRun; }
  // Negative if the token is not listed.
  ptrdiff_t place_of(int32_t token) const {
    const auto run = std::ranges::lower_bound(runs_, token / kRun);
    return run != runs_.end() && *run == token / kRun ? (run - runs_.begin()) * kRun + token % kRun : -1;
  }

 private:
  size_t vocabulary_;
  std::vector<int32_t> runs_;
  std::vector<float> logits_;
};

}  // namespace llamacore
