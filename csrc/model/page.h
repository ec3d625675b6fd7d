// Plain declarations only: the per-instruction-set kernels include this file.
#pragma once

namespace llamacore {

// A cache page holds this many consecutive positions of one sequence, for every layer.
constexpr int kPageTokens = 32;

}  // namespace llamacore
