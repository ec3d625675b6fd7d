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
  // Starts a round, and returns how many tokens to draft. While none is worthwhile, it tries one now and
  // then.
  // `costs` take the place of `least_chance`, if they are known for such a round.
  int begin(int most, double least_chance, DraftCosts* costs = nullptr);
  // Ends it, once `drafted` tokens were verified.
  void learn(int drafted, int accepted);

  // Notes tokens of the text.
  void observe(std::span<const int32_t> tokens);
  // How many of the first ids the head should choose among. Tokenizers give their low ids to frequent tokens,
  // and the output matrix is most of a head's cost.
  int vocabulary(int vocab_size) const;

  int64_t drafted = 0, accepted = 0;  // in all

 private:
  static constexpr int kFirstPause = 4;

  // Of recent draft tokens whose predecessors were accepted. They start from a guess.
  double hits_ = 1, tries_ = 1.5;
  int pause_ = kFirstPause, paused_ = 0;  // in rounds
  bool timed_, open_ = false;
  std::vector<double> bands_;  // for each range of ids, the weight of the recent tokens in it
};

}  // namespace llamacore
