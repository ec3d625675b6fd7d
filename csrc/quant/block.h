// A quantized block apart from its bit layout. Plain declarations only: the kernels include this file.
#pragma once

#include <cstdint>

namespace llamacore {

constexpr int kMaxBlockValues = 256;
constexpr int kMaxSubBlocks = 16;

// The values that a format can express.
//   flat:   d * code + min
//   nested: d * scale * code - min * sub_min, with a scale and a sub_min for every `sub` values
struct Grid {
  int values = 0;
  int sub = 0;                      // equals `values` in a flat format
  int low_code = 0, high_code = 0;  // only a format whose codes start at 0 has a minimum
  int low_scale = 0, high_scale = 0;
  bool curved = false;  // the only codes are those of kIq4Levels
};

// What is known of the inputs that a column's weights will meet.
struct Column {
  float variance = 1;
  float mean = 0;
  float feedback = 0;  // how much of the error in the product with the means this column should take up
};

// A run of columns of kPanelRows rows, in the order in which error feedback rounds them (cpu/feedback.h).
// With errors e, column j costs variances[j] (pulls[j] + e[j] + Σ factors[j][i] e[i])², summed over i < j.
struct FeedbackRun {
  int count;
  float* values;           // [count][kPanelRows]: the weights, each of which becomes its error
  const float* pulls;      // likewise: what the errors before this run add
  const float* factors;    // [count][count], with zeros from the diagonal on
  const float* variances;  // [count]
  float* costs;            // [kPanelRows], added to
  float* scratch;  // kFeedbackFloats, aligned for any vector. Some threads' stacks are too small for it.
};

constexpr int kFeedbackFloats = 7 * kMaxBlockValues * 16;

struct QuantBlock {
  uint16_t d, min;  // float16
  int scales[kMaxSubBlocks], sub_mins[kMaxSubBlocks];
  int codes[kMaxBlockValues];
};

}  // namespace llamacore
