#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

namespace llamacore {

// A batch's rows are too far apart for the processor to see the next one coming. So a loop that takes a short
// part of each asks for the part that is this many rows on.
constexpr int kRowsAhead = 4;

inline void prefetch_part(const float* part, size_t count) {
  for (size_t i = 0; i < count; i += 64 / sizeof(float)) __builtin_prefetch(part + i);
}

// How a thread reads weights: as this many sequential streams at once, prefetching each this many bytes
// ahead. It changes no result.
struct PrefetchPattern {
  int streams, ahead;
};

// Finds the pattern that reads memory fastest, by timing the matmuls that have to be done anyway. Processors
// differ: four streams gain a quarter on Zen 3, and lose a third on Zen 5.
class PrefetchTuner {
 public:
  // An odd number, so that in rotation each is tried on every matmul of a layer.
  static constexpr auto kPatterns = std::to_array<PrefetchPattern>(
      {{4, 256}, {4, 1024}, {4, 4096}, {2, 1024}, {2, 4096}, {2, 8192}, {1, 16384}});

  PrefetchPattern pattern() const { return kPatterns[tuning() ? call_ % kPatterns.size() : best_]; }
  // Reports a matmul that used that pattern.
  void record(size_t bytes, double seconds) {
    // Rates are summed, and not times, so that a matmul that the system interrupted counts for little.
    if (tuning() && seconds > 0) rates_[call_ % kPatterns.size()] += static_cast<double>(bytes) / seconds;
    call_ = (call_ + 1) % kPeriod;
    if (call_ != kTuningCalls) return;
    best_ = std::ranges::max_element(rates_) - rates_.begin();
    for (double& rate : rates_) rate /= 2;
  }

 private:
  static constexpr size_t kTuningCalls = 60 * kPatterns.size();
  static constexpr size_t kPeriod = 50 * kTuningCalls;  // the machine's other load changes, so tuning repeats

  bool tuning() const { return call_ < kTuningCalls; }

  size_t call_ = 0, best_ = 0;
  std::array<double, kPatterns.size()> rates_{};
};

}  // namespace llamacore
