// The CPU back end's matmuls.
#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include "base/bits.h"
#include "cpu/cpu_backend.h"

namespace llamacore {
namespace {

// Below this many bytes, a matmul is too short to time.
constexpr size_t kTimedBytes = size_t{1} << 18;
// For each thread, so as to stay in its second-level cache.
constexpr size_t kLookAheadBytes = size_t{1} << 18;
// Adapters come and go, so the matrices that were seen are forgotten now and then.
constexpr size_t kMostSuccessors = size_t{1} << 14;

int panels_of(const Linear& linear) { return ceil_div(linear.weight->rows, kPanelRows); }

int all_panels(const auto& tasks) {
  int total = 0;
  for (const auto& task : tasks) total += panels_of(*task.first.linear);
  return total;
}

// Cuts a range of panels into a run for each stream, and walks along all of them together.
template <class Visitor>
void for_groups(int first, int end, PrefetchPattern pattern, const Visitor& visit) {
  const int step = ceil_div(std::max(end - first, 0), pattern.streams);
  for (int i = first; i < first + step; ++i) visit(Group{i, step, ceil_div(end - i, step), pattern.ahead});
}

// Moves results, [panel][token][kPanelRows], to their columns of `out`.
void write_output(Rows out, int columns, Group group, const float* results, bool add) {
  for (int token = 0; token < out.count; ++token) {
    for (int p = 0; p < group.count; ++p) {
      const int first = group.index(p) * kPanelRows;
      const float* from = results + (static_cast<size_t>(p) * out.count + token) * kPanelRows;
      float* __restrict to = out[token] + first;
      if (token + kRowsAhead < out.count) __builtin_prefetch(out[token + kRowsAhead] + first, 1);
      const auto move = [&](auto count) {
        for (int i = 0; i < count; ++i) to[i] = add ? to[i] + from[i] : from[i];
      };
      columns - first < kPanelRows ? move(columns - first) : move(std::integral_constant<int, kPanelRows>());
    }
  }
}

}  // namespace

// Quantizes the input once for each format among the operands.
void CpuBackend::prepare(std::span<Task> tasks, Rows in) {
  std::vector<Operand> forms;
  const auto bytes_for = [&](const Operand& o) {
    return round_up<size_t>(in.count * o.kernel->input_bytes(in.width), 64);
  };
  const auto for_operands = [&](const auto& visit) {
    for (Task& task : tasks) {
      visit(task.first);
      if (task.second.linear != nullptr) visit(task.second);
    }
  };
  size_t total = 0;
  for_operands([&](Operand& o) {
    o.kernel = kernel_for(o);
    if (std::ranges::count(forms, o.kernel, &Operand::kernel) == 0) total += bytes_for(forms.emplace_back(o));
  });
  auto* next = inputs_.get<uint8_t>(total);
  for (Operand& form : forms) form.input = std::exchange(next, next + bytes_for(form));
  for_operands([&](Operand& o) { o.input = std::ranges::find(forms, o.kernel, &Operand::kernel)->input; });
  pool_.run(in.count, [&](int token, int /*thread*/) {
    for (const Operand& form : forms) form.kernel->prepare(form.input, token, in.count, in[token], in.width);
  });
}

void CpuBackend::multiply(float* out, const Operand& operand, Group group, int tokens, int thread) {
  const Matrix& matrix = *operand.linear->weight;
  multiply_panels(out, operand, group, tokens, thread);
  const std::vector<float>& bias = operand.linear->bias;
  for (int p = 0; p < group.count && !bias.empty(); ++p) {
    const int first = group.index(p) * kPanelRows, count = std::min(kPanelRows, matrix.rows - first);
    std::array<float, kPanelRows> padded{};
    std::copy_n(&bias[first], count, padded.begin());
    for (int token = 0; token < tokens; ++token, out += kPanelRows) {
      for (int i = 0; i < kPanelRows; ++i) out[i] += padded[i];
    }
  }
}

// Between two matmuls of a step, the memory would stand idle. But each step does them in the same order, so a
// worker can spend that time on the start of its next share.
void CpuBackend::look_ahead(std::span<const Task> tasks) {
  if (tasks.empty() || tasks[0].out.count > kFewTokens) return;
  if (successors_.size() > kMostSuccessors) successors_.clear();
  if (std::vector<Upcoming>& starts = successors_[previous_]; starts.empty()) {
    const int total = all_panels(tasks);
    const int64_t threads = pool_.threads();
    for (int thread = 0; thread < threads; ++thread) {
      int64_t panel = int64_t{total} * thread / threads;
      const Task* task = tasks.data();
      for (; task != &tasks.back() && panel >= panels_of(*task->first.linear); ++task)
        panel -= panels_of(*task->first.linear);
      const Matrix& matrix = *task->first.linear->weight;
      const auto base = reinterpret_cast<uintptr_t>(matrix.packed != nullptr ? matrix.packed : matrix.source);
      const size_t bytes = kPanelRows * matrix.row_bytes(), first = panel * bytes;
      const size_t most = std::min<size_t>(total / threads * bytes, kLookAheadBytes);
      starts.push_back({base + first, base + std::min(first + most, matrix.bytes())});
    }
  }
  previous_ = tasks[0].first.linear->weight;
  pool_.expect(successors_[previous_]);
}

void CpuBackend::run_tasks(std::span<const Task> tasks, const Activation* activation) {
  if (tasks.empty()) return;
  const int total = all_panels(tasks);
  int most_tokens = 0;
  size_t bytes = 0;
  for (const Task& task : tasks) {
    bytes += task.first.linear->weight->bytes() * (task.second.linear != nullptr ? 2 : 1);
    most_tokens = std::max(most_tokens, task.out.count);
  }
  const size_t capacity = static_cast<size_t>(most_tokens) * kMostPanels * kPanelRows;
  const bool mapped = tasks[0].first.linear->weight->packed == nullptr;
  PrefetchTuner& tuner = tuners_[mapped ? 1 : 0][most_tokens > 1 ? 1 : 0];
  const bool few = most_tokens <= kFewTokens;
  // A kernel that takes many panels reads the input once for them all, so it should not be left with few.
  const bool greedy = tasks[0].first.kernel->prompt_panels > kStreams && total >= 16 * pool_.threads();
  const int unit = few ? 1 : greedy ? 4 : 2;
  const auto start = std::chrono::steady_clock::now();
  pool_.run_ranges(ceil_div(total, unit), [&](int first, int end, int thread) {
    first *= unit, end *= unit;
    auto* results = scratch_[thread].floats.get<float>(2 * capacity);
    for (const Task& task : tasks) {
      const int count = panels_of(*task.first.linear), tokens = task.out.count;
      float* factors = task.second.linear != nullptr ? results + capacity : nullptr;
      const int from = std::max(first, 0), to = std::min(end, count);
      const int most = std::min(task.first.kernel->prompt_panels,
                                (factors != nullptr ? task.second : task.first).kernel->prompt_panels);
      const auto work = [&](Group group) {
        multiply(results, task.first, group, tokens, thread);
        if (factors != nullptr) multiply(factors, task.second, group, tokens, thread);
        if (activation != nullptr)
          kernels_.activate(results, results, factors, *activation, group.count * tokens * kPanelRows);
        write_output(task.out, task.first.linear->rows(), group, results, task.add);
      };
      if (most > kStreams && tokens > kFewTokens) {
        for (int i = from; i < to; i += most) work(Group{i, 1, std::min(most, to - i), 0});
      } else {
        for_groups(from, to,
                   few ? tuner.pattern() : PrefetchPattern{(to - from) % kStreams == 0 ? kStreams : 2, 1024},
                   work);
      }
      first -= count, end -= count;
    }
  });
  if (few && bytes >= kTimedBytes)
    tuner.record(bytes, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

// Each task gets an input of its own. `row_of` gives the input for each row of the tasks' outputs in turn.
void CpuBackend::multiply_apart(std::span<Task> tasks, const Activation* activation,
                                const std::function<const float*(int)>& row_of) {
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
  pool_.run(starts.back(), [&](int row, int /*thread*/) {
    const size_t index = std::ranges::upper_bound(starts, row) - starts.begin() - 1;
    const Task& task = tasks[index];
    const int token = row - starts[index];
    first->prepare(task.first.input, token, task.out.count, row_of(row), cols);
    if (second != first) second->prepare(task.second.input, token, task.out.count, row_of(row), cols);
  });
  run_tasks(tasks, activation);
}

void CpuBackend::linear(std::initializer_list<Matmul> matmuls, Input in) {
  std::vector<Task> tasks;
  tasks.reserve(matmuls.size());
  for (const Matmul& matmul : matmuls) {
    if (matmul.linear) tasks.push_back({matmul.out, {&matmul.linear}, {}, matmul.add});
  }
  prepare(tasks, normed(in));
  look_ahead(tasks);
  run_tasks(tasks, nullptr);
}

void CpuBackend::linear_heads(Rows out, std::span<const Linear> heads, Rows in) {
  const auto count = static_cast<int>(heads.size());
  const Rows to = out.reshaped(out.width / count), from = in.reshaped(in.width / count);
  std::vector<Task> tasks;
  tasks.reserve(count);
  for (int head = 0; head < count; ++head)
    tasks.push_back({{to[head], out.count, out.width}, {&heads[head]}, {}});
  multiply_apart(tasks, nullptr, [&](int row) { return from[row % in.count * count + row / in.count]; });
  const Matrix& shape = *heads[0].weight;
  for (int i = 0; i < to.count; ++i) std::copy(from[i] + shape.cols, from[i + 1], to[i] + shape.rows);
}

void CpuBackend::glu(Rows out, const FeedForward& ffn, Activation activation, Input in) {
  std::array tasks{Task{out, {&ffn.gate}, {ffn.up ? &ffn.up : nullptr}}};
  prepare(tasks, normed(in));
  look_ahead(tasks);
  run_tasks(tasks, &activation);
}

}  // namespace llamacore
