// The CPU back end's mixtures of experts. Each expert multiplies all of its tokens at once.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/bits.h"
#include "cpu/cpu_backend.h"

namespace llamacore {

void CpuBackend::route(const Experts& experts, Rows scores) {
  const size_t used = experts.used, all = used * scores.count;
  routes_.assignments.resize(all);
  routes_.weights.resize(all);
  pool_.run(scores.count, [&](int token, int /*thread*/) {
    const float* score = scores[token];
    int* best = &routes_.assignments[token * used];  // for now, the experts
    for (size_t expert = 0; expert < experts.each.size(); ++expert) {
      size_t place = std::min(expert, used);
      for (; place > 0 && score[expert] > score[best[place - 1]]; --place) {
        if (place < used) best[place] = best[place - 1];
      }
      if (place < used) best[place] = static_cast<int>(expert);
    }
    float* weights = &routes_.weights[token * used];
    float sum = 0;
    for (size_t i = 0; i < used; ++i) sum += weights[i] = std::exp(score[best[i]] - score[best[0]]);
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

// Each expert gets an input of its own, with just its tokens. `row_of` gives an assignment's input row.
template <class RowOf>
void CpuBackend::multiply_experts(std::span<Task> tasks, const Activation* activation, const RowOf& row_of) {
  const int cols = tasks[0].first.linear->weight->cols;
  const MatmulKernel* first = kernel_for(tasks[0].first);
  const MatmulKernel* second = tasks[0].second.linear != nullptr ? kernel_for(tasks[0].second) : first;
  const size_t first_bytes = round_up<size_t>(first->input_bytes(cols), 64);
  const size_t second_bytes = second != first ? round_up<size_t>(second->input_bytes(cols), 64) : 0;
  std::vector<int> starts{0};
  for (const Task& task : tasks) starts.push_back(starts.back() + task.out.count);

  auto* next = inputs_.get<uint8_t>(starts.back() * (first_bytes + second_bytes));
  for (Task& task : tasks) {
    task.first.kernel = first, task.second.kernel = second;
    task.first.input = next;
    task.second.input = second != first ? next + task.out.count * first_bytes : next;
    next += task.out.count * (first_bytes + second_bytes);
  }
  pool_.run(starts.back(), [&](int assignment, int /*thread*/) {
    const size_t index = std::ranges::upper_bound(starts, assignment) - starts.begin() - 1;
    const Task& task = tasks[index];
    const int token = assignment - starts[index];
    first->prepare(task.first.input, token, task.out.count, row_of(assignment), cols);
    if (second != first) second->prepare(task.second.input, token, task.out.count, row_of(assignment), cols);
  });
  run_tasks(tasks, activation);
}

void CpuBackend::expert_glu(Rows out, const Experts& experts, Activation activation, Input in) {
  std::vector<Task> tasks;
  for (size_t e = 0; const FeedForward& expert : experts.each) {
    const Rows part = out.part(routes_.starts[e], routes_.starts[e + 1]);
    if (++e, part.count > 0) tasks.push_back({part, {&expert.gate}, {&expert.up}});
  }
  const Rows rows = normed(in);
  multiply_experts(tasks, &activation, [&](int assignment) { return rows[routes_.tokens[assignment]]; });
}

void CpuBackend::expert_sum(Rows out, const Experts& experts, Rows in, bool add) {
  const Rows results{intermediate_.get<float>(static_cast<size_t>(in.count) * out.width), in.count,
                     out.width};
  std::vector<Task> tasks;
  for (size_t e = 0; const FeedForward& expert : experts.each) {
    const Rows part = results.part(routes_.starts[e], routes_.starts[e + 1]);
    if (++e, part.count > 0) tasks.push_back({part, {&expert.down}, {}});
  }
  multiply_experts(tasks, nullptr, [&](int assignment) { return in[assignment]; });
  pool_.run(out.count, [&](int token, int thread) {
    float* sum = add ? scratch_[thread].floats.get<float>(out.width) : out[token];
    std::fill_n(sum, out.width, 0.0F);
    for (int i = token * experts.used; i < (token + 1) * experts.used; ++i)
      kernels_.add_scaled(sum, results[routes_.assignments[i]], routes_.weights[i], out.width);
    if (add) kernels_.add_scaled(out[token], sum, 1, out.width);
  });
}

}  // namespace llamacore
