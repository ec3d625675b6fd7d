#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernel_set.h"

namespace llamacore {

// The kernel sets that this processor can run, from the plainest to the best.
std::vector<const KernelSet*> usable_kernel_sets();

// Throws std::invalid_argument unless the set is usable.
const KernelSet& kernel_set_named(std::string_view name);

}  // namespace llamacore
