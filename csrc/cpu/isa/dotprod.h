// The primitives on NEON with dot products, as in Apple's M1 and Arm's cores from the Cortex-A55 and Neoverse
// N1 on.
#pragma once

#include "cpu/kernel_set.h"

namespace llamacore {
constexpr int kLanes = 4;
constexpr Dots kDots = Dots::kSignedQuads;
}  // namespace llamacore

#include "cpu/isa/sdot.h"
