// DRY ("don't repeat yourself") penalizes the tokens that would extend a repetition.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "sample/suffix_automaton.h"

namespace llamacore {

// What each token of a vocabulary spells.
struct Pieces {
  std::vector<std::string> bytes;
};

struct DrySettings {
  double multiplier = 0;  // 0 is off
  double base = 1;
  int allowed_length = 0;
  int last_n = 0;  // -1 is the whole history
  std::vector<std::string> breakers;
  std::shared_ptr<Pieces> pieces;  // needed if there are breakers
};

// Breakers are looked for in the history's bytes as it grows. So one is found however it is cut into tokens,
// and a new set of them costs no pass over the vocabulary.
class Dry {
 public:
  explicit Dry(DrySettings settings);

  // What to subtract from the logits of the tokens that would extend a repetition; always finite.
  // `history` must extend that of the last call.
  std::unordered_map<int32_t, double> penalties(std::span<const int32_t> history);

 private:
  void read(int32_t token);
  Continuations continuations(std::span<const int32_t> history);

  DrySettings settings_;
  size_t longest_breaker_ = 0;
  std::string tail_;                            // enough of the latest text to hold the start of any breaker
  size_t read_ = 0;                             // how many tokens of the history
  std::unordered_map<int32_t, size_t> counts_;  // of each token read that is not a breaker by itself
  size_t unbroken_ = 0;                         // the tokens after the one in which the latest breaker ends
  SuffixAutomaton index_;
};

}  // namespace llamacore
