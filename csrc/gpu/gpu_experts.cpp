// The GPU back end's mixtures of experts. The routes stay on the device.
//
// With few tokens, each assignment to an expert is a matvec of its own. Otherwise they are sorted, and each
// expert multiplies all of its tokens at once. The matrices of latent attention's heads run as experts too.
#include <algorithm>
#include <utility>

#include "base/bits.h"
#include "gpu/gpu_backend.h"

namespace llamacore {
namespace {

constexpr int kRoutingThreads = 256;

}  // namespace

// Each stack is loaded as any other, and then read back.
void GpuBackend::stream(std::span<const Experts* const> all, const std::function<void()>& poll) {
  for (size_t part = 0; part < all[0]->stacks().size(); ++part) {
    size_t most = 0;
    for (const Experts* experts : all) most = std::max(most, bytes_for(experts->stacks()[part]));
    const std::shared_ptr<DeviceMemory> staging = device_.allocate(most);
    for (const Experts* experts : all) {
      const Stack stack = experts->stacks()[part];
      fill(stack, staging, 0);
      const auto resident = std::make_shared<Resident>(*stack[0]->resident);
      resident->streamed = std::make_shared<Memory>(allocate(bytes_for(stack)));
      device_.read(resident->streamed->get(), *staging, 0, bytes_for(stack));
      for (const Matrix* matrix : stack) matrix->resident = resident;
      poll();
    }
  }
}

bool GpuBackend::fetch(const Experts& experts, int tokens) {
  const Resident* gate = experts.each[0].gate.weight->resident.get();
  if (gate == nullptr || !gate->streamed) return gate != nullptr;
  if (tokens < experts.streamed_from()) return false;
  for (const Stack& stack : experts.stacks()) {
    const Resident& resident = *stack[0]->resident;
    transfer(resident.streamed->get(), *resident.memory, 0, bytes_for(stack), true);
  }
  return true;
}

void GpuBackend::route(const Experts& experts, Rows scores) {
  const int all = scores.count * experts.used;
  const auto& [gate, up, down] = experts.each[0];
  const bool sorted =
      (scores.count > 1 && all > scores.width) || !multiplies_each({gate.weight, up.weight, down.weight});
  routed_ = {};
  routed_.scores = at(scores), routed_.tokens = scores.count;
  routed_.experts = scores.width, routed_.used = experts.used;
  routed_.scaled = experts.scales.empty() ? 0 : 1, routed_.sorted = sorted ? 1 : 0;
  chosen_ = temporary(kChosen, all, 1).memory;
  const auto run = [&](auto... bias) {
    launch(device_.kernel({"route", kRoutingThreads, router_options(experts.router)}), scores.count, 1,
           {chosen_, temporary(kWeights, all, 1).memory, scores.memory, vector(experts.scales), bias...},
           routed_);
  };
  experts.router.is_plain() ? run() : run(vector(experts.router.bias));
}

// The sort waits until a matmul has chosen its kernel, and is repeated if the next has tiles of another size.
std::pair<DeviceMemory*, int> GpuBackend::tile_tokens(const Routing& routing, int tile) {
  DeviceMemory* chosen = routing.kind != ROUTE_NONE ? chosen_ : nullptr;
  if (routing.kind != ROUTE_SORTED) return {chosen, ceil_div(routing.tokens, tile)};
  const int tiles = routing.tokens / tile + routing.experts;
  DeviceMemory* routes = temporary(kRoutes, routing.tokens + tiles * ROUTE_INTS, 1).memory;
  if (std::exchange(routed_.tile, tile) != tile) {
    launch(device_.kernel({"sort_assignments", kRoutingThreads}), routing.experts, 1,
           {routes, temporary(kPlaces, routing.tokens, 1).memory, chosen}, routed_);
  }
  return {routes, tiles};
}

// Only a kernel for one token can give each its own expert.
bool GpuBackend::multiplies_each(std::initializer_list<const Matrix*> matrices) const {
  return std::ranges::all_of(matrices, [&](const Matrix* matrix) {
    return matrix == nullptr || select_matmul(*matrix, 1, 1, 1).variant.tokens == 1;
  });
}

std::vector<Assignment> GpuBackend::assignments() {
  std::vector<int> chosen(static_cast<size_t>(routed_.tokens) * routed_.used);
  device_.read(chosen.data(), *chosen_, 0, sizeof(int) * chosen.size());
  std::vector<Assignment> all;
  all.reserve(chosen.size());
  for (int i = 0; const int expert : chosen) all.push_back({expert, i++ / routed_.used});
  if (routed_.sorted != 0)
    std::ranges::sort(all, {}, [](Assignment v) { return std::pair(v.expert, v.token); });
  return all;
}

// A matmul's input has a row for each token, or for each assignment.
GpuBackend::Routing GpuBackend::routing(bool from_tokens) const {
  const int all = routed_.tokens * routed_.used;
  if (routed_.sorted != 0) return {ROUTE_SORTED, routed_.experts, all, 1, from_tokens};
  return {ROUTE_EACH, routed_.experts, all, from_tokens ? routed_.used : 1};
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

void GpuBackend::expert_glu(Rows out, const Experts& experts, Activation activation, Input in) {
  Prepared prepared{in};
  const FeedForward& first = experts.each[0];
  const Operand gates{out, first.gate.weight, biases(experts, &FeedForward::gate)};
  if (first.up)
    return gate(gates, {out, first.up.weight, biases(experts, &FeedForward::up)}, activation, prepared,
                routing(true));
  multiply(std::array{gates}, prepared, nullptr, routing(true));
  apply(out, activation);
}

void GpuBackend::expert_sum(Rows out, const Experts& experts, Rows in, bool add) {
  const Rows results = temporary(kExpertRows, in.count, out.width);
  Prepared prepared{in};
  multiply(std::array{Operand{results, experts.each[0].down.weight, biases(experts, &FeedForward::down)}},
           prepared, nullptr, routing(false));
  routed_.out = at(out), routed_.width = out.width, routed_.add = add ? 1 : 0;
  launch(device_.kernel({"sum_experts", kRoutingThreads}), ceil_div<size_t>(out.size(), kRoutingThreads), 1,
         {out.memory, results.memory, temporaries_[kWeights].last(), temporaries_[kPlaces].last()}, routed_);
}

// Each head of each token is an assignment to the expert that has that head's matrix.
void GpuBackend::linear_heads(Rows out, std::span<const Linear> heads, Rows in) {
  const Matrix& matrix = *heads[0].weight;
  const int count = static_cast<int>(heads.size()), all = in.count * count,
            rest = in.width / count - matrix.cols;
  const bool sorted = in.count > 1 || !multiplies_each({&matrix});
  routed_ = {}, chosen_ = counting_list(all, 1, count);
  routed_.tokens = all, routed_.experts = count, routed_.used = 1, routed_.sorted = sorted ? 1 : 0;

  const Rows whole = in.reshaped(matrix.cols + rest);
  Prepared prepared{rest != 0 ? temporary(kHeads, all, matrix.cols) : whole};
  if (rest != 0) copy(prepared.in.rows, whole, 0);
  const bool joins = sorted || rest != 0;
  const Rows products = joins ? temporary(kExpertRows, all, matrix.rows) : out.reshaped(matrix.rows);
  multiply(std::array{Operand{products, &matrix, nullptr}}, prepared, nullptr, routing(true));
  if (!joins) return;
  launch(device_.kernel({"join_heads", kRoutingThreads}), ceil_div<size_t>(out.size(), kRoutingThreads), 1,
         {out.memory, products.memory, in.memory, temporaries_[kPlaces].last()},
         JoinArgs{at(out), at(in), all, matrix.rows, matrix.cols, rest, routed_.sorted});
}

}  // namespace llamacore
