// Which of the host's matrices get a packed copy, when the memory may not hold them all.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "model/spec.h"

namespace llamacore {

struct PackingPlan {
  size_t bytes = 0;        // to pack, at most
  bool on_demand = false;  // the memory cannot hold the rest
};

// Gets the bytes of all the weights that could be packed, and of those that every token reads.
using PackingPolicy = std::function<PackingPlan(size_t all, size_t always_read)>;

// Those that every token reads come first, then routed experts, and last the tables of which it reads a row.
std::vector<Matrix*> choose_packed(const Spec& spec, std::span<Matrix* const> on_host,
                                   const PackingPolicy& policy);

}  // namespace llamacore
