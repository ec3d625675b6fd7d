// What a round of decoding costs with each number of draft tokens. That depends on the model, the processor
// and its other load: four tokens take 1.3 times as long as one where memory sets the pace, and twice as long
// where arithmetic does. So the rounds that have to be done anyway are timed. It changes no result.
#pragma once

#include <array>

namespace llamacore {

// A head is less often right the further it looks, and both back ends are fastest for up to four tokens.
constexpr int kMostHeadDrafts = 3;

// For each draft token of a round: the least chance that it and those before it are accepted, at which it is
// worth verifying.
using LeastChances = std::array<double, kMostHeadDrafts>;

// For a sequence that has its steps to itself.
class DraftCosts {
 public:
  // What gives the most tokens a second, if a draft token is accepted with this chance on average. While
  // drafts pay, it now and then forces one more or fewer than usual, so that their costs stay known.
  LeastChances choose(double chance);
  // Reports a round that took the sequence from one length to another.
  void record(int drafts, double seconds, int from, int to);

 private:
  // The logarithm of the factor by which each further draft token makes a round longer.
  std::array<double, kMostHeadDrafts> steps_{0.15, 0.15, 0.15};
  std::array<int, kMostHeadDrafts> samples_{};
  unsigned rounds_ = 0;
  int last_drafts_ = 0, last_length_ = -1;
  double last_seconds_ = 0;
};

}  // namespace llamacore
