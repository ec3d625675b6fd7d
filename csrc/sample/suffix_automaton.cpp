#include "sample/suffix_automaton.h"

#include <utility>

namespace llamacore {

void SuffixAutomaton::append(int32_t token) {
  states_.push_back({size() + 1, 0, -1, {}});
  int state = std::exchange(last_, static_cast<int>(states_.size()) - 1);
  while (state >= 0 && states_[state].next.emplace(token, last_).second) state = states_[state].link;
  if (state < 0) return;
  const int target = states_[last_].link = states_[state].next[token];
  if (states_[target].length == states_[state].length + 1) return;

  // The target's shorter substrings now end at one more place than its longer ones, so they split off.
  const auto split = static_cast<int>(states_.size());
  states_.push_back(State(states_[target]));
  states_[split].length = states_[state].length + 1;
  states_[target].link = states_[last_].link = split;
  for (; state >= 0 && states_[state].next[token] == target; state = states_[state].link)
    states_[state].next[token] = split;
}

// The first state along the links that has more continuations than `first`, or -1. They only gain along the
// links, so equal counts mean equal sets. A periodic text has as many alike states as periods, and the
// shortcuts, compressed as in union-find, keep each call from walking over them again.
int SuffixAutomaton::skip_alike(int first) {
  const auto alike = [&](int state) {
    return state >= 0 && states_[state].next.size() == states_[first].next.size();
  };
  const auto after = [&](int state) {
    return alike(states_[state].shortcut) ? states_[state].shortcut : states_[state].link;
  };
  int last = first;
  while (alike(after(last))) last = after(last);
  for (int state = first; state != last;) {
    State& passed = states_[std::exchange(state, after(state))];
    passed.shortcut = last;
  }
  return states_[last].link;
}

Continuations SuffixAutomaton::continuations(size_t shortest) {
  Continuations out;
  for (int state = last_; state >= 0 && states_[state].length >= shortest; state = skip_alike(state)) {
    for (const auto& [token, target] : states_[state].next) out.try_emplace(token, states_[state].length);
  }
  return out;
}

}  // namespace llamacore
