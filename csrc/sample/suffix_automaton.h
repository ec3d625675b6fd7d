// An index of a growing text, which finds what followed the earlier occurrences of each of its suffixes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

namespace llamacore {

// For each token, the length of the longest suffix of the text that it has followed before.
using Continuations = std::unordered_map<int32_t, size_t>;

// Blumer et al. (1985). A state stands for the substrings that end at the same places.
class SuffixAutomaton {
 public:
  size_t size() const { return states_[last_].length; }
  void append(int32_t token);
  // Only for suffixes of at least `shortest` tokens. The empty suffix is followed by every token of the text.
  Continuations continuations(size_t shortest);

 private:
  struct State {
    size_t length = 0;  // of its longest substring
    int link = -1;      // the state of the longest suffix that ends at more places
    int shortcut = -1;  // a state further along the links, which had the same continuations when last seen
    std::map<int32_t, int> next;
  };

  int skip_alike(int first);

  std::vector<State> states_{State()};
  int last_ = 0;  // the whole text's
};

}  // namespace llamacore
