// How much of a draft head's work pays for one request, judging by how its drafts have fared.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/draft_costs.h"

namespace llamacore {

class DraftPolicy {
 public:
  // Unless it is `timed`, it goes by counts of tokens alone, and makes the same passes every time.
  explicit DraftPolicy(bool timed) : timed_(timed) {}

  // The number of draft tokens that are all accepted with at least this chance.
  int worthwhile(double least_chance) const;
  // Starts a round, and returns how many tokens to draft at most. While none is worthwhile, it tries one now
  // and then. `costs` take the place of `least_chance`, if they are known for such a round.
  int begin(int most, double least_chance, DraftCosts* costs = nullptr);
  // The head has drafted a token, whose logit leads all others by `margin`. Returns whether it should go on.
  bool offer(int32_t token, float margin);
  // How many of the offered tokens are worth verifying. The last may not be.
  int verified() const { return verified_; }
  double verified_share() const {
    return offers_.empty() ? 1 : verified_ / static_cast<double>(offers_.size());
  }
  // Ends the round. Of `drafts` tokens, `right` were accepted, and `next` was sampled after those.
  void learn(int drafts, int right, int32_t next);

  // Notes tokens of the text.
  void observe(std::span<const int32_t> tokens);
  // How many of the first ids the head should choose among. Tokenizers give their low ids to frequent tokens,
  // and the output matrix is most of a head's cost.
  int vocabulary(int vocab_size) const;

  int64_t drafted = 0, accepted = 0;  // in all

 private:
  static constexpr int kFirstPause = 4;

  // A head is more often right where its choice is clear, so drafts are also counted by these margins.
  static constexpr std::array kMargins{0.5F, 1.5F, 3.F};

  // Of recent draft tokens whose predecessors were accepted.
  struct Tally {
    double hits = 0, tries = 0;
    void add(bool hit);
  };
  struct Offer {
    int32_t token;
    int level;  // how many of kMargins it reached
  };

  double chance() const { return all_.hits / all_.tries; }

  Tally all_{1, 1.5};  // a first estimate
  std::array<Tally, kMargins.size() + 1> by_level_;
  LeastChances least_{};
  std::vector<Offer> offers_;
  double reached_ = 1;  // the chance that all of those are accepted
  int verified_ = 0;
  int pause_ = kFirstPause, paused_ = 0;  // in rounds
  bool timed_, open_ = false;
  std::vector<double> bands_;  // for each range of ids, the weight of the recent tokens in it
};

}  // namespace llamacore
