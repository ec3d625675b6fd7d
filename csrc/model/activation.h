// Plain declarations only: the per-instruction-set kernels include this file.
#pragma once

#include <cstdint>

namespace llamacore {

// An element-wise function, with a constant `c`.
struct Activation {
  enum Kind : uint8_t {
    kScale,  // c x
    kClamp,  // x, within ±c
    kCap,    // c tanh(x / c)
    kSigmoid,
    kSilu,
    kGelu,  // in its tanh form
    kExactGelu,
    kClampedSilu,  // g sigmoid(1.702 g) with g = min(x, c). What it multiplies is held within ±c, plus 1.
    kReluSquared,
  };
  Kind kind;
  float c;
};

}  // namespace llamacore
