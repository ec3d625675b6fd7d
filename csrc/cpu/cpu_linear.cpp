// The CPU back end's norms and matrix products.
#include <algorithm>
#include <array>
#include <utility>

#include "base/bits.h"
#include "cpu/cpu_backend.h"

namespace llamacore {
namespace {

int panels_of(const Linear& linear) { return ceil_div(linear.weight->rows, kPanelRows); }

// Moves a panel's results, [token][kPanelRows], to their columns of `out`.
void deliver(Rows out, int index, const float* results, bool add) {
  const int first = index * kPanelRows;
  const auto move = [&](auto count) {
    for (int token = 0; token < out.count; ++token, results += kPanelRows) {
      float* __restrict to = out[token] + first;
      for (int i = 0; i < count; ++i) to[i] = add ? to[i] + results[i] : results[i];
    }
  };
  if (out.width - first < kPanelRows) return move(out.width - first);
  move(std::integral_constant<int, kPanelRows>());
}

}  // namespace

void CpuBackend::keep_rows(Rows& rows, std::span<const int32_t> kept) {
  rows.count = 0;
  for (const int32_t row : kept) std::memmove(rows[rows.count++], rows[row], sizeof(float) * rows.width);
}

void CpuBackend::norm(Rows out, const Norm& norm, Rows in) {
  pool_.run(in.count, [&](int token, int /*thread*/) {
    kernels_.rms_norm(out[token], in[token], norm.weight.data(), norm.epsilon, in.width);
  });
}

// Quantizes the input once for each format among the operands.
void CpuBackend::prepare(std::span<Operand> operands, Rows in) {
  const auto bytes_for = [&](const Operand& o) { return round_up<size_t>(in.count * o.kernel->input_bytes(in.width), 64); };
  const auto first_like = [&](const Operand& o) -> Operand& { return *std::ranges::find(operands, o.kernel, &Operand::kernel); };
  size_t total = 0;
  for (Operand& o : operands) {
    o.kernel = kernels_.matmul(o.linear->weight->format->type());
    if (&first_like(o) == &o) total += bytes_for(o);
  }
  auto* next = inputs_.get<uint8_t>(total);
  for (Operand& o : operands) o.input = &first_like(o) == &o ? std::exchange(next, next + bytes_for(o)) : first_like(o).input;
  pool_.run(in.count, [&](int token, int /*thread*/) {
    for (const Operand& o : operands) {
      if (&first_like(o) == &o) o.kernel->prepare(o.input, token, in.count, in[token], in.width);
    }
  });
}

void CpuBackend::multiply(float* out, const Operand& operand, int index, int tokens, int thread) {
  const Matrix& matrix = *operand.linear->weight;
  operand.kernel->multiply(out, panel(matrix, index, thread), operand.input, tokens, matrix.cols);
  const std::vector<float>& bias = operand.linear->bias;
  if (bias.empty()) return;
  const int first = index * kPanelRows, count = std::min(kPanelRows, matrix.rows - first);
  for (int token = 0; token < tokens; ++token, out += kPanelRows) {
    for (int i = 0; i < count; ++i) out[i] += bias[first + i];
  }
}

void CpuBackend::linear(std::initializer_list<Product> products, Rows in) {
  std::vector<Operand> operands;
  operands.reserve(products.size());
  int panels = 0;
  for (const Product& product : products) {
    operands.push_back({&product.linear});
    panels += panels_of(product.linear);
  }
  prepare(operands, in);
  pool_.run(panels, [&](int index, int thread) {
    size_t which = 0;
    while (index >= panels_of(*operands[which].linear)) index -= panels_of(*operands[which++].linear);
    const Product& product = std::data(products)[which];
    auto* results = scratch_[thread].floats.get<float>(static_cast<size_t>(in.count) * kPanelRows);
    multiply(results, operands[which], index, in.count, thread);
    deliver(product.out, index, results, product.add);
  });
}

void CpuBackend::glu(Rows out, const Linear& gate, const Linear& up, Rows in) {
  std::array operands{Operand{&gate}, Operand{&up}};
  prepare(operands, in);
  pool_.run(panels_of(up), [&](int index, int thread) {
    const int count = in.count * kPanelRows;
    auto* gates = scratch_[thread].floats.get<float>(size_t{2} * count);
    multiply(gates, operands[0], index, in.count, thread);
    multiply(gates + count, operands[1], index, in.count, thread);
    kernels_.swiglu(gates, gates + count, count);
    deliver(out, index, gates, false);
  });
}

}  // namespace llamacore
