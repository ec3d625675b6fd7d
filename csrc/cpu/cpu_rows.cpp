// The CPU back end's scratch buffers, norms and elementwise operations.
#include <algorithm>
#include <cstring>

#include "cpu/cpu_backend.h"

namespace llamacore {

Rows CpuBackend::rows(Scratch which, int count, int width) {
  return {buffers_[static_cast<size_t>(which)].get<float>(static_cast<size_t>(count) * width), count, width};
}

void CpuBackend::upload(Rows out, const float* in) { std::copy_n(in, out.size(), out.data); }
void CpuBackend::download(float* out, Rows in) { std::copy_n(in.data, in.size(), out); }

void CpuBackend::keep_rows(Rows& rows, std::span<const int32_t> kept) {
  rows.count = 0;
  for (const int32_t row : kept) std::memmove(rows[rows.count++], rows[row], sizeof(float) * rows.width);
}

void CpuBackend::copy(Rows out, Rows in, int first) {
  for (int row = 0; row < out.count; ++row) std::copy_n(in[row] + first, out.width, out[row]);
}

void CpuBackend::repeat(Rows out, Rows in) {
  pool_.run(out.count, [&](int row, int /*thread*/) {
    std::copy_n(in[row / (out.count / in.count)], in.width, out[row]);
  });
}

void CpuBackend::add(Rows out, Rows in) {
  pool_.run(in.count,
            [&](int token, int /*thread*/) { kernels_.add_scaled(out[token], in[token], 1, in.width); });
}

void CpuBackend::apply(Rows rows, Activation activation) {
  pool_.run(rows.count, [&](int token, int /*thread*/) {
    kernels_.activate(rows[token], rows[token], nullptr, activation, rows.width);
  });
}

void CpuBackend::modulate(Rows rows, Activation activation, Rows by) {
  pool_.run(rows.count, [&](int token, int /*thread*/) {
    if (by.width == rows.width)
      return kernels_.activate(rows[token], by[token], rows[token], activation, rows.width);
    Activation scale{Activation::kScale, 0};
    kernels_.activate(&scale.c, by[token], nullptr, activation, 1);
    kernels_.activate(rows[token], rows[token], nullptr, scale, rows.width);
  });
}

void CpuBackend::norm(Rows out, const Norm& norm, Rows in) {
  const auto size = static_cast<int>(norm.weight.size()) / norm.groups;
  pool_.run(in.count, [&](int token, int /*thread*/) {
    for (int first = 0; first < in.width; first += size) {
      float* to = out[token] + first;
      const float* from = in[token] + first;
      const int at = first % (size * norm.groups);
      if (norm.centered) kernels_.center(to, from, size);
      kernels_.rms_norm(to, norm.centered ? to : from, &norm.weight[at], norm.epsilon, size);
      if (!norm.bias.empty()) kernels_.add_scaled(to, &norm.bias[at], 1, size);
    }
  });
}

Rows CpuBackend::normed(Input in) {
  if (in.norm == nullptr) return in.rows;
  const Rows out{intermediate_.get<float>(in.rows.size()), in.rows.count, in.rows.width};
  norm(out, *in.norm, in.rows);
  return out;
}

}  // namespace llamacore
