// The CPU back end's mixtures of experts. Each expert multiplies all of its tokens at once.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/cpu_backend.h"

namespace llamacore {
namespace {

// Fills `best` with the places of the largest values, in falling order.
void find_best(std::span<int> best, std::span<const float> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    size_t place = std::min(i, best.size());
    for (; place > 0 && values[i] > values[best[place - 1]]; --place) {
      if (place < best.size()) best[place] = best[place - 1];
    }
    if (place < best.size()) best[place] = static_cast<int>(i);
  }
}

// Takes the experts outside the best groups out of the running. `scores` has room for those of the groups.
void drop_worst_groups(std::span<float> merits, const Router& router, float* scores) {
  const size_t size = merits.size() / router.groups;
  for (int group = 0; group < router.groups; ++group) {
    const std::span<float> members = merits.subspan(group * size, size);
    std::array<int, 2> best{};
    find_best(std::span(best).first(router.group_best), members);
    scores[group] = members[best[0]] + (router.group_best == 2 ? members[best[1]] : 0);
  }
  for (int group = 0; group < router.groups; ++group) {
    int better = 0;
    for (int other = 0; other < router.groups; ++other)
      better += scores[other] > scores[group] || (scores[other] == scores[group] && other < group) ? 1 : 0;
    if (better >= router.used_groups)
      std::ranges::fill(merits.subspan(group * size, size), -std::numeric_limits<float>::infinity());
  }
}

// Picks and weighs one token's experts. `scratch` holds three numbers for each expert.
void route_token(std::span<int> best, float* weights, const Router& router, std::span<const float> scores,
                 float* scratch, const KernelSet& kernels) {
  if (router.is_plain()) {  // then the other experts' weights do not matter
    find_best(best, scores);
    for (const int expert : best) *weights++ = std::exp(scores[expert] - scores[best[0]]);
    return;
  }
  const std::span<float> all(scratch, scores.size()), merits(scratch + scores.size(), scores.size());
  if (router.sigmoid) {
    kernels.activate(scratch, scores.data(), nullptr, {Activation::kSigmoid, 0},
                     static_cast<int>(all.size()));
  } else {
    const float largest = std::ranges::max(scores);
    float sum = 0;
    for (size_t i = 0; i < all.size(); ++i) sum += all[i] = std::exp(scores[i] - largest);
    for (float& weight : all) weight /= sum;
  }
  for (size_t i = 0; i < all.size(); ++i) merits[i] = all[i] + (router.bias.empty() ? 0 : router.bias[i]);
  if (router.used_groups < router.groups) drop_worst_groups(merits, router, scratch + 2 * all.size());
  find_best(best, merits);
  for (const int expert : best) *weights++ = all[expert];
}

}  // namespace

void CpuBackend::route(const Experts& experts, Rows scores) {
  const size_t used = experts.used, all = used * scores.count;
  routes_.assignments.resize(all);
  routes_.weights.resize(all);
  pool_.run(scores.count, [&](int token, int thread) {
    const size_t count = experts.each.size();
    const std::span best(&routes_.assignments[token * used], used);  // for now, the experts
    float* weights = &routes_.weights[token * used];
    route_token(best, weights, experts.router, {scores[token], count},
                scratch_[thread].floats.get<float>(3 * count), kernels_);
    // Sigmoids may all be 0.
    const float sum = experts.router.normalized ? std::accumulate(weights, weights + used, 1e-20F) : 1;
    for (size_t i = 0; i < used; ++i)
      weights[i] *= (experts.scales.empty() ? 1 : experts.scales[best[i]]) / sum;
  });

  routes_.starts.assign(experts.each.size() + 1, 0);
  for (const int expert : routes_.assignments) ++routes_.starts[expert];
  std::partial_sum(routes_.starts.begin(), routes_.starts.end(), routes_.starts.begin());
  routes_.tokens.resize(all);
  for (size_t i = all; i-- > 0;) {
    routes_.assignments[i] = --routes_.starts[routes_.assignments[i]];
    routes_.tokens[routes_.assignments[i]] = static_cast<int>(i / used);
  }
}

std::vector<Assignment> CpuBackend::assignments() {
  std::vector<Assignment> all;
  for (int expert = 0; expert + 1 < std::ssize(routes_.starts); ++expert) {
    for (int i = routes_.starts[expert]; i < routes_.starts[expert + 1]; ++i)
      all.push_back({expert, routes_.tokens[i]});
  }
  return all;
}

// The disk gets all of a layer's reads at once.
void CpuBackend::request_routed(const Experts& experts) {
  if (!experts.each[0].down.weight->on_demand) return;
  std::vector<const Matrix*> wanted;
  for (size_t e = 0; e < experts.each.size(); ++e) {
    if (routes_.starts[e] == routes_.starts[e + 1]) continue;
    const FeedForward& expert = experts.each[e];
    for (const Matrix* matrix : {expert.gate.weight, expert.up.weight, expert.down.weight}) {
      if (matrix != nullptr && matrix->file) wanted.push_back(matrix);
    }
  }
  pool_.run(static_cast<int>(wanted.size()),
            [&](int i, int /*thread*/) { wanted[i]->file->request(wanted[i]->source, wanted[i]->bytes()); });
}

void CpuBackend::expert_glu(Rows out, const Experts& experts, Activation activation, Input in) {
  request_routed(experts);
  std::vector<Task> tasks;
  for (size_t e = 0; const FeedForward& expert : experts.each) {
    const Rows part = out.part(routes_.starts[e], routes_.starts[e + 1]);
    if (++e, part.count > 0) tasks.push_back({part, {&expert.gate}, {expert.up ? &expert.up : nullptr}});
  }
  const Rows rows = normed(in);
  multiply_apart(tasks, &activation, [&](int assignment) { return rows[routes_.tokens[assignment]]; });
}

void CpuBackend::expert_sum(Rows out, const Experts& experts, Rows in, bool add) {
  const Rows results{intermediate_.get<float>(static_cast<size_t>(in.count) * out.width), in.count,
                     out.width};
  std::vector<Task> tasks;
  for (size_t e = 0; const FeedForward& expert : experts.each) {
    const Rows part = results.part(routes_.starts[e], routes_.starts[e + 1]);
    if (++e, part.count > 0) tasks.push_back({part, {&expert.down}, {}});
  }
  multiply_apart(tasks, nullptr, [&](int assignment) { return in[assignment]; });
  pool_.run(out.count, [&](int token, int thread) {
    float* sum = add ? scratch_[thread].floats.get<float>(out.width) : out[token];
    std::fill_n(sum, out.width, 0.0F);
    for (int i = token * experts.used; i < (token + 1) * experts.used; ++i)
      kernels_.add_scaled(sum, results[routes_.assignments[i]], routes_.weights[i], out.width);
    if (add) kernels_.add_scaled(out[token], sum, 1, out.width);
  });
}

}  // namespace llamacore
