#pragma once

#include <functional>

#include "base/buffer.h"
#include "model/backend.h"
#include "model/batch.h"

namespace llamacore {

struct Buffers {
  Buffer x, h, q, k, v, a, f;
};

// Runs the batch, filling the cache, and `logits` with a row for each of its outputs.
// `poll` is called between blocks of work, and may throw to abandon the pass.
void forward(Rows logits, const Spec& spec, const Batch& batch, Ops& op, Buffers& buffers,
             const std::function<void()>& poll);

}  // namespace llamacore
