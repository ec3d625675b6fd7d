#pragma once

#include <array>
#include <map>
#include <unordered_map>
#include <vector>

#include "base/buffer.h"
#include "cpu/kernel_set.h"
#include "cpu/prefetch.h"
#include "cpu/thread_pool.h"
#include "model/backend.h"

namespace llamacore {

// Panels of a matrix that are multiplied together: `count` of them, `step` apart.
struct Group {
  int first, step, count;
  int ahead;  // as in PrefetchPattern

  int index(int p) const { return first + p * step; }
};

// For the queries that do not see all positions: the runs that each does see, in rising order.
using Selection = std::map<std::pair<const Sequence*, int>, std::vector<Gap>>;

// Splits each operation by output rows or heads, so the thread count changes no result.
class CpuBackend final : public Host {
 public:
  // `rounded` is as in KernelSet::matmul.
  CpuBackend(const KernelSet& kernels, int threads, bool rounded = false);

  // cpu_weights.cpp
  Memory pack(std::span<Matrix* const> matrices, const std::function<void(size_t)>& progress) override;
  void gather(Rows out, const Matrix& table, std::span<const int32_t> rows) override;

  // cpu_rows.cpp
  Rows rows(Scratch which, int count, int width) override;
  void upload(Rows out, const float* in) override;
  void download(float* out, Rows in) override;
  void keep_rows(Rows& rows, std::span<const int32_t> kept) override;
  void copy(Rows out, Rows in, int first) override;
  void repeat(Rows out, Rows in) override;
  void add(Rows out, Rows in) override;
  void apply(Rows rows, Activation activation) override;
  void modulate(Rows rows, Activation activation, Rows by) override;
  void norm(Rows out, const Norm& norm, Rows in) override;

  // cpu_linear.cpp
  void linear(std::initializer_list<Matmul> matmuls, Input in) override;
  void linear_heads(Rows out, std::span<const Linear> heads, Rows in) override;
  void glu(Rows out, const FeedForward& ffn, Activation activation, Input in) override;

  // cpu_experts.cpp
  void route(const Experts& experts, Rows scores) override;
  std::vector<Assignment> assignments() override;
  void expert_glu(Rows out, const Experts& experts, Activation activation, Input in) override;
  void expert_sum(Rows out, const Experts& experts, Rows in, bool add) override;

  // cpu_recurrence.cpp
  void convolve(Rows out, const Convolution& convolution, std::span<const Slot> slots, Rows in) override;
  void scan(Rows out, const StateSpace& net, std::span<const Slot> slots, ScanInputs in) override;
  void delta_rule(Rows out, const DeltaRule& net, std::span<const Slot> slots, DeltaInputs in) override;

  // cpu_attention.cpp
  void read_positions(Positions out, const Attention& attention, const Sequence& sequence) const override;
  void write_positions(const Sequence& sequence, const Attention& attention, Positions in) const override;
  void store(const Attention& attention, std::span<const Slot> slots, Rows keys, Rows values) override;
  void attend(Rows out, const Attention& attention, std::span<const Slot> slots, Rows queries) override;

  // cpu_indexer.cpp
  void select(const Indexer& indexer, std::span<const Slot> slots, Rows queries, Rows keys) override;

  // cpu_quantize.cpp. The mean square and the mean of each column's input may each be empty.
  void quantize(uint8_t* out, const Format& format, Rows in, std::span<const float> importance,
                std::span<const float> means);
  void dequantize(Rows out, const Matrix& matrix);
  // For feedback.cpp.
  const KernelSet& kernels() const { return kernels_; }
  ThreadPool& pool() { return pool_; }
  void in_parallel(int count, const std::function<void(int)>& work) override {
    pool_.run(count, [&](int item, int /*thread*/) { work(item); });
  }

 private:
  struct alignas(128) ThreadScratch {
    Buffer weights, padding, floats;
  };
  // A matrix, with the input in the form that its kernel reads.
  struct Operand {
    const Linear* linear = nullptr;
    const MatmulKernel* kernel = nullptr;
    uint8_t* input = nullptr;
  };
  // The first matmul, through an activation if there is one, and times the second if there is one.
  // It fills as many columns of `out` as the matrix has rows.
  struct Task {
    Rows out;
    Operand first, second;
    bool add = false;
  };

  // The assignments of tokens to experts, sorted by expert.
  struct Routes {
    std::vector<int> starts;       // each expert's first assignment, and the end
    std::vector<int> tokens;       // of each assignment
    std::vector<int> assignments;  // [token][Experts::used]
    std::vector<float> weights;    // likewise
  };

  Rows normed(Input in);
  void multiply_panels(float* out, const Operand& operand, Group group, int tokens, int thread);
  const MatmulKernel* kernel_for(const Operand& o) const {
    return kernels_.matmul(o.linear->weight->format->type(), rounded_);
  }
  void prepare(std::span<Task> tasks, Rows in);
  void look_ahead(std::span<const Task> tasks);
  void run_tasks(std::span<const Task> tasks, const Activation* activation);
  void multiply_apart(std::span<Task> tasks, const Activation* activation,
                      const std::function<const float*(int)>& row_of);
  void multiply(float* out, const Operand& operand, Group group, int tokens, int thread);
  void request_routed(const Experts& experts);
  void convolve_row(float* out, const Convolution& convolution, const Slot& slot, Rows in, int token) const;

  void store_block_keys(const Indexer& indexer, std::span<const Slot> slots, Rows keys);
  std::vector<float> block_scores(const Indexer& indexer, std::span<const Slot> slots, Rows queries,
                                  Gap blocks, RopeTables Slot::* tables);

  const KernelSet& kernels_;
  bool rounded_;
  ThreadPool pool_;
  std::vector<ThreadScratch> scratch_;                  // one for each thread
  std::array<std::array<PrefetchTuner, 2>, 2> tuners_;  // by packed or mapped, and one token or a few
  // Where each thread began on the matmul that followed a matrix's. A key may have ceased to exist.
  std::unordered_map<const Matrix*, std::vector<Upcoming>> successors_;
  const Matrix* previous_ = nullptr;
  std::array<Buffer, static_cast<size_t>(Scratch::kCount)> buffers_;
  Buffer inputs_, intermediate_;
  Routes routes_;
  Selection selection_;
};

}  // namespace llamacore
