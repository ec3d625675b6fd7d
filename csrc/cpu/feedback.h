// Rounding with error feedback (GPTQ), and the linear algebra that it needs. All sums go through the CPU back
// end's matmul, so no result depends on the threads.
#pragma once

#include "cpu/cpu_backend.h"

namespace llamacore {

// Adds the first columns of xᵀx to `sums`, which may be taller than wide. What lies above the diagonal means
// nothing afterwards.
// x is rounded to BF16 first, which a `rounded` back end multiplies at up to twice the rate.
void add_covariance(CpuBackend& cpu, Rows sums, Rows x);

// A row's rounding errors e cost e H eᵀ, where H is the covariance of the inputs. With H = U D Uᵀ and U unit
// upper triangular, that is Σ D[j] (e U)[j]². Term j depends only on the columns up to j, so each column in
// turn is rounded to make its own term small.
//
// The columns with the largest inputs go first, while the most others are left to make up for them. That
// order keeps the blocks and sub-blocks of every format together, so one factor serves all formats.
class Feedback {
 public:
  // H is the lower triangle of `sums`, with the positive `damping` added to its diagonal. `poll` may throw.
  // Any rows below that square are the aims of one matrix. Its row with the aim a is then not rounded to its
  // own weights, but to a H⁻¹.
  Feedback(CpuBackend& cpu, Rows sums, std::span<const float> damping, const std::function<void()>& poll);

  int width() const { return static_cast<int>(order_.size()); }
  // Returns the cost of the rows' errors. If there are aims, these must be all rows of their matrix.
  double quantize(CpuBackend& cpu, uint8_t* out, const Format& format, Rows in,
                  const std::function<void()>& poll) const;

 private:
  // `run_` columns in the order of rounding.
  struct Run {
    Memory earlier;            // U's entries for the columns before the run, as a matmul's input
    std::vector<float> inner;  // FeedbackRun::factors
  };

  int run_;
  std::vector<int> order_;
  std::vector<float> variances_;  // D
  std::vector<Run> runs_;
  std::vector<float> aims_;  // a H⁻¹ U for each, which is the pull on a row of zeros
};

}  // namespace llamacore
