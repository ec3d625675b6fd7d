#include "sample/dry.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "base/error.h"

namespace llamacore {
namespace {

// Takes any float to the lowest one, yet is finite.
constexpr double kLargestPenalty = 1e39;

// Entry d > 0 is how many of the last tokens also stand d places earlier: the Z algorithm, read backwards.
std::vector<size_t> repeat_lengths(std::span<const int32_t> tokens) {
  const auto back = [&](size_t distance) { return tokens[tokens.size() - 1 - distance]; };
  std::vector<size_t> lengths(tokens.size());
  size_t start = 0, end = 0;  // the distances covered by the match that reaches furthest
  for (size_t d = 1; d < tokens.size(); ++d) {
    size_t length = d < end ? std::min(lengths[d - start], end - d) : 0;
    while (d + length < tokens.size() && back(length) == back(d + length)) ++length;
    lengths[d] = length;
    if (d + length > end) {
      start = d;
      end = d + length;
    }
  }
  return lengths;
}

}  // namespace

Dry::Dry(DrySettings settings) : settings_(std::move(settings)) {
  if (!settings_.breakers.empty() && !settings_.pieces) {
    fail<std::invalid_argument>("DRY's breakers need the vocabulary's pieces");
  }
  for (const std::string& breaker : settings_.breakers) {
    longest_breaker_ = std::max(longest_breaker_, breaker.size());
  }
}

void Dry::read(int32_t token) {
  const size_t known = tail_.size();
  // The padding rows of an embedding table spell nothing.
  if (settings_.pieces && token >= 0 && token < std::ssize(settings_.pieces->bytes)) {
    tail_ += settings_.pieces->bytes[token];
  }
  bool ends_here = false, whole = false;
  for (const std::string& breaker : settings_.breakers) {
    ends_here |= tail_.find(breaker, known - std::min(known, breaker.size() - 1)) != std::string::npos;
    whole |= tail_.find(breaker, known) != std::string::npos;
  }
  unbroken_ = ends_here ? 0 : unbroken_ + 1;
  if (!whole) ++counts_[token];
  tail_.erase(0, tail_.size() - std::min(tail_.size(), longest_breaker_));
}

// The index answers without a pass over the history, but cannot forget. So once the window has begun to
// slide, each call scans it.
Continuations Dry::continuations(std::span<const int32_t> history) {
  const size_t allowed = settings_.allowed_length;
  if (settings_.last_n < 0 || std::ssize(history) <= settings_.last_n) {
    for (const int32_t token : history.subspan(index_.size())) index_.append(token);
    Continuations found = index_.continuations(allowed);
    // The first token follows nothing, not even the empty suffix.
    if (!history.empty() && counts_.contains(history[0]) && counts_[history[0]] == 1) found.erase(history[0]);
    return found;
  }
  const std::vector<size_t> lengths = repeat_lengths(history.last(settings_.last_n));
  Continuations found;
  for (size_t d = 1; d < lengths.size(); ++d) {
    if (lengths[d] < allowed) continue;
    size_t& longest = found[history[history.size() - d]];
    longest = std::max(longest, lengths[d]);
  }
  return found;
}

std::unordered_map<int32_t, double> Dry::penalties(std::span<const int32_t> history) {
  for (; read_ < history.size(); ++read_) read(history[read_]);
  const size_t allowed = settings_.allowed_length;
  if (unbroken_ < allowed) return {};

  std::unordered_map<int32_t, double> amounts;
  for (const auto& [token, length] : continuations(history)) {
    if (!counts_.contains(token)) continue;
    const double growth =
        std::pow(settings_.base, static_cast<double>(std::min(length, unbroken_) - allowed));
    amounts[token] = std::min(settings_.multiplier * growth, kLargestPenalty);
  }
  return amounts;
}

}  // namespace llamacore
