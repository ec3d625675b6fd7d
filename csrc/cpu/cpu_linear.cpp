// The CPU back end's norms and matrix products.
#include <algorithm>
#include <array>
#include <utility>

#include "base/bits.h"
#include "cpu/cpu_backend.h"

namespace llamacore {
namespace {

int panels_of(const Linear& linear) { return ceil_div(linear.weight->rows, kPanelRows); }

// Cuts a range of panels into kStreams runs, and walks along all of them together.
template <class Visit>
void for_groups(int first, int end, const Visit& visit) {
  const int step = ceil_div(end - first, kStreams);
  for (int i = first; i < first + step; ++i) visit(Group{i, step, ceil_div(end - i, step)});
}

// Moves results, [panel][token][kPanelRows], to their columns of `out`.
void deliver(Rows out, Group group, const float* results, bool add) {
  const auto move = [&](int first, auto count) {
    for (int token = 0; token < out.count; ++token, results += kPanelRows) {
      float* __restrict to = out[token] + first;
      for (int i = 0; i < count; ++i) to[i] = add ? to[i] + results[i] : results[i];
    }
  };
  for (int p = 0; p < group.count; ++p) {
    const int first = group.index(p) * kPanelRows;
    if (out.width - first < kPanelRows) {
      move(first, out.width - first);
    } else {
      move(first, std::integral_constant<int, kPanelRows>());
    }
  }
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
  const auto bytes_for = [&](const Operand& o) {
    return round_up<size_t>(in.count * o.kernel->input_bytes(in.width), 64);
  };
  const auto first_like = [&](const Operand& o) -> Operand& {
    return *std::ranges::find(operands, o.kernel, &Operand::kernel);
  };
  size_t total = 0;
  for (Operand& o : operands) {
    o.kernel = kernels_.matmul(o.linear->weight->format->type());
    if (&first_like(o) == &o) total += bytes_for(o);
  }
  auto* next = inputs_.get<uint8_t>(total);
  for (Operand& o : operands)
    o.input = &first_like(o) == &o ? std::exchange(next, next + bytes_for(o)) : first_like(o).input;
  pool_.run(in.count, [&](int token, int /*thread*/) {
    for (const Operand& o : operands) {
      if (&first_like(o) == &o) o.kernel->prepare(o.input, token, in.count, in[token], in.width);
    }
  });
}

void CpuBackend::multiply(float* out, const Operand& operand, Group group, int tokens, int thread) {
  const Matrix& matrix = *operand.linear->weight;
  operand.kernel->multiply(out, panels(matrix, group, thread), operand.input, tokens, matrix.cols);
  const std::vector<float>& bias = operand.linear->bias;
  for (int p = 0; p < group.count && !bias.empty(); ++p) {
    const int first = group.index(p) * kPanelRows, count = std::min(kPanelRows, matrix.rows - first);
    for (int token = 0; token < tokens; ++token, out += kPanelRows) {
      for (int i = 0; i < count; ++i) out[i] += bias[first + i];
    }
  }
}

void CpuBackend::linear(std::initializer_list<Product> products, Rows in) {
  std::vector<Operand> operands;
  operands.reserve(products.size());
  int total = 0;
  for (const Product& product : products) {
    operands.push_back({&product.linear});
    total += panels_of(product.linear);
  }
  prepare(operands, in);
  pool_.run_ranges(total, [&](int first, int end, int thread) {
    auto* results = scratch_[thread].floats.get<float>(static_cast<size_t>(in.count) * kStreams * kPanelRows);
    for (size_t i = 0; const Product& product : products) {
      const int count = panels_of(product.linear);
      for_groups(std::max(first, 0), std::min(end, count), [&](Group group) {
        multiply(results, operands[i], group, in.count, thread);
        deliver(product.out, group, results, product.add);
      });
      first -= count, end -= count, ++i;
    }
  });
}

void CpuBackend::glu(Rows out, const Linear& gate, const Linear& up, Rows in) {
  std::array operands{Operand{&gate}, Operand{&up}};
  prepare(operands, in);
  pool_.run_ranges(panels_of(up), [&](int first, int end, int thread) {
    const size_t room = static_cast<size_t>(in.count) * kStreams * kPanelRows;
    auto* gates = scratch_[thread].floats.get<float>(2 * room);
    for_groups(first, end, [&](Group group) {
      multiply(gates, operands[0], group, in.count, thread);
      multiply(gates + room, operands[1], group, in.count, thread);
      kernels_.swiglu(gates, gates + room, group.count * in.count * kPanelRows);
      deliver(out, group, gates, false);
    });
  });
}

}  // namespace llamacore
