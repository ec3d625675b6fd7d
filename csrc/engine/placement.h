// Which back end runs each block of a model.
#pragma once

#include <algorithm>

#include "model/spec.h"

namespace llamacore {

struct Offload {
  std::optional<int> layers;  // at most, from the last on; as many as fit if not given
  CacheTypes types{CacheType::kF16, CacheType::kF16};
  int context_size = INT_MAX;
};

struct Placement {
  bool on_gpu(int block) const { return !obstacles[block]; }
  bool uses_gpu() const { return std::ranges::any_of(obstacles, std::logical_not()); }

  std::vector<std::optional<Obstacle>> obstacles;  // of each block: what keeps it on the host
  std::vector<std::string> faults;                 // what went wrong on the way
  std::vector<Matrix*> host_matrices;
};

// Loads the GPU's blocks, if there is a GPU. Matrices that the host does not need let go of their file.
// `progress` gets the bytes of each stack, and may throw.
Placement place(Spec& spec, Accelerator* gpu, const Offload& offload,
                const std::function<void(size_t)>& progress);

}  // namespace llamacore
