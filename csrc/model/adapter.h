// A LoRA adapter: for some of a model's matrices, a change of low rank that is applied beside them.
#pragma once

#include <unordered_map>

#include "model/spec.h"

namespace llamacore {

// The matrix gains scale * b a. For a lookup, `a` is a table with a row for each token.
struct LowRank {
  Linear a, b;
  float scale = 1;

  int rank() const { return b.weight->cols; }
};

struct Adapter {
  const Spec* spec = nullptr;
  std::unordered_map<const Matrix*, LowRank> lookups, matmuls;
  std::deque<Matrix> matrices;
  Memory packed;
};

}  // namespace llamacore
