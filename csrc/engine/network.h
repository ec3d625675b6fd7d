#pragma once

#include "engine/observers.h"
#include "engine/placement.h"
#include "model/batch.h"

namespace llamacore {

// A sequence of blocks with the back ends that run them: a model, or its draft head.
struct Network {
  Backend& backend_of(int block) const {
    return placement.on_gpu(block) ? static_cast<Backend&>(*gpu) : host;
  }
  CacheLayout cache_layout(CacheTypes types) const;
  // One forward pass. `seen` may be null.
  void run(const Batch& batch, const std::function<void()>& poll, Observations* seen) const;

  const Spec& spec;
  const Placement& placement;
  Host& host;
  Accelerator* gpu;  // null unless a block runs there
};

}  // namespace llamacore
