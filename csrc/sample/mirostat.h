// Mirostat (Basu et al., ICLR 2021) cuts off the unlikely tokens, and moves the cut after each token so that
// the mean surprise of the sampled tokens is `tau` bits.
#pragma once

#include <cstddef>
#include <span>

namespace llamacore {

class Mirostat {
 public:
  // How many of the best tokens version 1 fits its law to.
  static constexpr size_t kFitted = 100;

  Mirostat(double tau, double eta) : tau_(tau), eta_(eta), mu_(2 * tau) {}

  // Version 1: how many tokens to keep, from 1 to `vocab_size`. `best` is the best logits, in falling order.
  size_t top_k(std::span<const float> best, double temperature, size_t vocab_size) const;
  // Version 2: the least probability to keep.
  double least_probability() const;
  // Learns from the sampled token's probability among those kept.
  void observe(double probability);

 private:
  double tau_, eta_;
  double mu_;  // the most surprise to allow, in bits
};

}  // namespace llamacore
