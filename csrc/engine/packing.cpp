#include "engine/packing.h"

#include <array>
#include <set>

namespace llamacore {

std::vector<Matrix*> choose_packed(const Spec& spec, std::span<Matrix* const> on_host,
                                   const PackingPolicy& policy) {
  std::set<const Matrix*> experts, head;  // which may be the table of embeddings
  for (const auto& block : spec.blocks) {
    if (block->routed_experts() == nullptr) continue;
    for (const Stack& stack : block->routed_experts()->stacks()) experts.insert(stack.begin(), stack.end());
  }
  for (const Stack& stack : spec.blocks.back()->matrices()) head.insert(stack.begin(), stack.end());

  enum Use : uint8_t { kAlways, kRouted, kLookedUp, kUses };
  std::array<std::vector<Matrix*>, kUses> by_use;
  size_t all = 0, always_read = 0;
  for (Matrix* matrix : on_host) {
    if (matrix->stays_mapped) continue;
    const bool looked_up = matrix->is_table && !head.contains(matrix);
    const Use use = looked_up ? kLookedUp : experts.contains(matrix) ? kRouted : kAlways;
    by_use[use].push_back(matrix);
    all += matrix->bytes();
    if (use == kAlways) always_read += matrix->bytes();
  }

  PackingPlan plan = policy(all, always_read);
  for (Matrix* expert : by_use[kRouted]) expert->on_demand = plan.on_demand;
  std::vector<Matrix*> chosen;
  for (const std::vector<Matrix*>& matrices : by_use) {
    for (Matrix* matrix : matrices) {
      if (matrix->bytes() > plan.bytes) continue;
      chosen.push_back(matrix);
      plan.bytes -= matrix->bytes();
    }
  }
  return chosen;
}

}  // namespace llamacore
