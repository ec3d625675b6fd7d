// Which back end runs each block of a model.
#pragma once

#include <algorithm>
#include <map>

#include "model/spec.h"

namespace llamacore {

// The default batch size of a model that streams experts: each batch copies all of them once.
constexpr int kStreamedBatch = 4096;

struct Offload {
  std::optional<int> layers;  // at most, from the last on; as many as fit if not given
  CacheTypes types{CacheType::kF16, CacheType::kF16};
  std::optional<int> context_size;
  size_t cache_bytes = 0;  // the budget for all pages, if the user gave one
  int cpu_moe = 0;         // the experts of so many first layers stay on the host
  // Experts are streamed only if the host's weights, with their second copy, fit in this.
  size_t host_bytes = 0;
};

struct Placement {
  bool on_gpu(int block) const { return !obstacles[block]; }
  bool uses_gpu() const { return std::ranges::any_of(obstacles, std::logical_not()); }

  std::vector<std::optional<Obstacle>> obstacles;  // of each block: what keeps it on the host
  std::vector<std::string> faults;                 // what went wrong on the way
  std::vector<Matrix*> host_matrices;
  // For blocks on the GPU, by their layer: what keeps the routed experts on the host.
  std::map<int, Obstacle> host_experts;
  bool shortlists = false;  // the GPU can pick the best logits
  int streamed_from = 0;    // the smallest batch that copies those to the GPU, or 0 if none does
  // Why a token's last bits depend on the rest of its batch. Empty if they do not.
  std::string batch_dependence;
};

// Drops each matrix's source unless the host needs it, and likewise its copy on the GPU. Returns the host's.
std::vector<Matrix*> release_unneeded(Spec& spec, const std::vector<Stack>& on_host,
                                      const std::vector<Stack>& on_gpu);

// Loads the GPU's blocks, if there is a GPU. Matrices that the host does not need let go of their file.
// `progress` gets the bytes of each stack, or 0 after kernels were compiled, and may throw.
Placement place(Spec& spec, Accelerator* gpu, const Offload& offload,
                const std::function<void(size_t)>& progress);

}  // namespace llamacore
