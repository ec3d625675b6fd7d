// The GPU back end's mixtures of experts. The routes stay on the device.
//
// With few tokens, each assignment to an expert is a matvec of its own. Otherwise they are sorted, and each
// expert multiplies all of its tokens at once.
#include <algorithm>

#include "base/bits.h"
#include "gpu/gpu_backend.h"

namespace llamacore {
namespace {

constexpr int kRoutingThreads = 256;

}  // namespace

void GpuBackend::route(const Experts& experts, Rows scores) {
  const int all = scores.count * experts.used;
  const bool sorted = (scores.count > 1 && all > scores.width) || !multiplies_each(experts);
  routed_ = {at(scores),    0, scores.width, experts.used, scores.count, 0, experts.scales.empty() ? 0 : 1,
             sorted ? 1 : 0};
  DeviceMemory* chosen = temporary(kChosen, all, 1).memory;
  launch(device_.kernel({"route", kRoutingThreads}), scores.count, 1,
         {chosen, temporary(kWeights, all, 1).memory, scores.memory, vector(experts.scales)}, routed_);
  if (!sorted) return;
  launch(device_.kernel({"sort_assignments", kRoutingThreads}), 1, 1,
         {temporary(kStarts, scores.width + 1, 1).memory, temporary(kTokens, all, 1).memory,
          temporary(kAssignments, all, 1).memory, chosen},
         routed_);
}

// Only a kernel for one token can give each its own expert.
bool GpuBackend::multiplies_each(const Experts& experts) const {
  const FeedForward& expert = experts.each[0];
  return std::ranges::all_of(std::array{&expert.gate, &expert.up, &expert.down}, [&](const Linear* part) {
    return select_matmul(*part->weight, 1, 1).variant.tokens == 1;
  });
}

std::vector<Assignment> GpuBackend::assignments() {
  std::vector<int> chosen(static_cast<size_t>(routed_.tokens) * routed_.used);
  device_.read(chosen.data(), *temporaries_[kChosen].last(), 0, sizeof(int) * chosen.size());
  std::vector<Assignment> all;
  all.reserve(chosen.size());
  for (int i = 0; const int expert : chosen) all.push_back({expert, i++ / routed_.used});
  if (routed_.sorted != 0)
    std::ranges::sort(all, {}, [](Assignment v) { return std::pair(v.expert, v.token); });
  return all;
}

GpuBackend::Routing GpuBackend::routing(int share) {
  if (routed_.sorted != 0)
    return {ROUTE_SORTED, temporaries_[kStarts].last(), routed_.experts, routed_.tokens, 1};
  return {ROUTE_EACH, temporaries_[kChosen].last(), routed_.experts, routed_.tokens * routed_.used, share};
}

DeviceMemory* GpuBackend::biases(const Experts& experts, Linear FeedForward::* part) {
  const std::vector<float>& first = (experts.each[0].*part).bias;
  if (first.empty() || vectors_.contains(first.data())) return vector(first);
  std::shared_ptr<DeviceMemory> memory = device_.allocate(sizeof(float) * first.size() * experts.each.size());
  for (size_t e = 0; const FeedForward& expert : experts.each)
    device_.write(*memory, sizeof(float) * first.size() * e++, (expert.*part).bias.data(),
                  sizeof(float) * first.size());
  device_.wait();
  return (vectors_[first.data()] = std::move(memory)).get();
}

void GpuBackend::expert_glu(Rows out, const Experts& experts, Activation activation, Rows in) {
  if (routed_.sorted != 0) {
    const Rows sorted = temporary(kExpertRows, out.count, in.width);
    pick(sorted, in, temporaries_[kTokens].last());
    in = sorted;
  }
  Prepared prepared{in};
  const FeedForward& first = experts.each[0];
  gate({out, first.gate.weight, biases(experts, &FeedForward::gate)},
       {out, first.up.weight, biases(experts, &FeedForward::up)}, activation, prepared,
       routing(experts.used));
}

void GpuBackend::expert_sum(Rows out, const Experts& experts, Rows in) {
  const Rows results = temporary(kExpertRows, in.count, out.width);
  Prepared prepared{in};
  multiply(std::array{Operand{results, experts.each[0].down.weight, biases(experts, &FeedForward::down)}},
           prepared, nullptr, routing(1));
  routed_.out = at(out), routed_.width = out.width;
  launch(device_.kernel({"sum_experts", kRoutingThreads}), ceil_div<size_t>(out.size(), kRoutingThreads), 1,
         {out.memory, results.memory, temporaries_[kWeights].last(), temporaries_[kAssignments].last()},
         routed_);
}

}  // namespace llamacore
