#include "cuda/graphs.h"

#include <algorithm>
#include <utility>

namespace llamacore::cuda {
namespace {

constexpr size_t kShortestRun = 12;
constexpr int kMostDoublings = 4;
constexpr size_t kMostGraphs = 512;

template <class Use>
int with_node(Launch& launch, const Use& use) {
  std::array<void*, std::tuple_size_v<decltype(launch.buffers)> + 1> parameters{};
  for (size_t i = 0; i < launch.buffer_count; ++i) parameters[i] = &launch.buffers[i];
  parameters[launch.buffer_count] = launch.args.data();
  const Function& f = *launch.function;
  const KernelNode node{f.handle,          {launch.groups[0], launch.groups[1], 1},
                        {f.threads, 1, 1}, f.shared_bytes,
                        parameters.data(), nullptr,
                        nullptr,           nullptr};
  return use(&node);
}

}  // namespace

GraphQueue::Graph::~Graph() {
  if (executable != nullptr) cu.GraphExecDestroy(executable);
  if (source != nullptr) cu.GraphDestroy(source);
}

void GraphQueue::Graph::build(std::span<Launch> all) {
  check(cu.GraphCreate(&source, 0), "making a graph");
  for (Launch& launch : all) {
    const Handle before = nodes.empty() ? nullptr : nodes.back();
    const bool overlaps =
        before != nullptr && launch.function->starts_early && cu.GraphAddDependencies_v2 != nullptr;
    Handle& added = nodes.emplace_back();
    check(with_node(launch,
                    [&](const KernelNode* node) {
                      const size_t plain_edges = before != nullptr && !overlaps ? 1 : 0;
                      return cu.GraphAddKernelNode_v2(&added, source, &before, plain_edges, node);
                    }),
          "adding a kernel to a graph");
    if (overlaps)
      check(cu.GraphAddDependencies_v2(source, &before, &added, &kProgrammaticEdge, 1), "linking kernels");
  }
  check(cu.GraphInstantiateWithFlags(&executable, source, 0), "instantiating a graph");
  launches.assign(all.begin(), all.end());
}

// An update does not affect earlier launches of the graph.
void GraphQueue::Graph::update(std::span<Launch> all) {
  const auto set = api().GraphExecKernelNodeSetParams_v2;
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i] == launches[i]) continue;
    check(with_node(all[i], [&](const KernelNode* node) { return set(executable, nodes[i], node); }),
          "updating a graph");
    launches[i] = all[i];
  }
}

bool GraphQueue::add(const Launch& launch) {
  pending_.push_back(launch);
  return pending_.size() >= kShortestRun << std::min(runs_, kMostDoublings);
}

bool GraphQueue::needs(Address buffer) const {
  return std::ranges::any_of(
      pending_, [&](const Launch& launch) { return std::ranges::count(launch.buffers, buffer) != 0; });
}

void GraphQueue::submit(Handle stream) {
  if (pending_.empty()) return;
  std::vector<Launch> run = std::exchange(pending_, {});
  decltype(graphs_)::key_type key{runs_++, {}};
  for (const Launch& launch : run) key.second.push_back(launch.function);
  if (graphs_.size() >= kMostGraphs) graphs_.clear();
  const auto [place, fresh] = graphs_.try_emplace(std::move(key));
  try {
    fresh ? place->second.build(run) : place->second.update(run);
    check(api().GraphLaunch(place->second.executable, stream), "launching kernels");
  } catch (...) {
    graphs_.erase(place);
    throw;
  }
}

}  // namespace llamacore::cuda
