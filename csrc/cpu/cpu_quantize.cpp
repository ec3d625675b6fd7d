// Whole matrices to and from their formats, on the CPU back end's threads.
#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "base/bits.h"
#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "quant/encode.h"

namespace llamacore {
namespace {

void round_floats(const KernelSet& kernels, Type type, uint8_t* out, const float* values, size_t count) {
  if (type == Type::kF32) {
    std::memcpy(out, values, sizeof(float) * count);
  } else if (type == Type::kBF16) {
    for (size_t i = 0; i < count; ++i) write_as(out + 2 * i, to_bf16(values[i]));
  } else {
    const size_t whole = count / kPanelRows * kPanelRows;
    kernels.to_halves(out, values, static_cast<int>(whole));
    std::array<float, kPanelRows> rest{};
    std::array<uint8_t, sizeof(uint16_t) * kPanelRows> halves{};
    std::copy(values + whole, values + count, rest.begin());
    kernels.to_halves(halves.data(), rest.data(), kPanelRows);
    std::copy_n(halves.begin(), 2 * (count - whole), out + 2 * whole);
  }
}

std::string writable_names() {
  std::string names;
  for (uint32_t id = 0; id <= UINT8_MAX; ++id) {
    const Format* format = find_format(id);
    if (format != nullptr && format->runs() && (format->block_values == 1 || find_encoder(format->type())))
      names += text(names.empty() ? "" : ", ", format->name);
  }
  return names;
}

// An error e in a row costs Σ variance e² + (Σ mean e)². Each column's feedback is its least-squares share in
// cancelling the second term, given the columns that are still to come.
std::vector<Column> describe_columns(size_t width, std::span<const float> importance,
                                     std::span<const float> means) {
  constexpr double kLeastVariance = 0.1;  // as a share of the mean square, since the means are estimates
  std::vector<Column> columns(width);
  double rest = 1;
  for (size_t i = importance.size(); i-- > 0;) {
    const double square = importance[i], given = means.empty() ? 0 : means[i];
    if (!std::isfinite(square + given) || square < 0) {
      fail<std::invalid_argument>("importance must be finite and not negative, and means must be finite");
    }
    const double most = std::sqrt((1 - kLeastVariance) * square), mean = std::clamp(given, -most, most);
    const double variance = square - mean * mean, pull = variance > 0 ? mean / variance : 0;
    rest += pull * mean;
    columns[i] = {static_cast<float>(variance), static_cast<float>(mean), static_cast<float>(pull / rest)};
  }
  return columns;
}

}  // namespace

void CpuBackend::quantize(uint8_t* out, const Format& format, Rows in, std::span<const float> importance,
                          std::span<const float> means) {
  const Encoder* encoder = find_encoder(format.type());
  if (encoder == nullptr && format.block_values > 1) {
    fail<std::invalid_argument>("llamacore reads ", format.name, " but cannot write it; choose one of ",
                                writable_names());
  }
  const size_t row_bytes = format.bytes(in.width);
  const std::vector<Column> columns = describe_columns(in.width, importance, means);

  pool_.run(ceil_div(in.count, kPanelRows), [&](int panel, int thread) {
    const int first = panel * kPanelRows, count = std::min(kPanelRows, in.count - first);
    uint8_t* to = out + first * row_bytes;
    const size_t values = static_cast<size_t>(count) * in.width;
    check_range(format, in[first], values);
    if (encoder == nullptr) return round_floats(kernels_, format.type(), to, in[first], values);

    std::fill_n(to, count * row_bytes, 0);
    auto* blocks = scratch_[thread].floats.get<QuantBlock>(kPanelRows);
    std::array<float, kPanelRows> drifts{};
    for (int column = 0; column < in.width; column += format.block_values, to += format.block_bytes) {
      std::array<const float*, kPanelRows> rows{};
      for (int r = 0; r < kPanelRows; ++r) rows[r] = in[first + std::min(r, count - 1)] + column;
      kernels_.fit(blocks, encoder->grid, rows.data(), &columns[column], drifts.data());
      for (int r = 0; r < count; ++r) encoder->encode(to + r * row_bytes, blocks[r]);
    }
  });
}

void CpuBackend::dequantize(Rows out, const Matrix& matrix) {
  pool_.run(out.count, [&](int row, int /*thread*/) {
    const uint8_t* from = matrix.source + row * matrix.row_bytes();
    const int whole = matrix.format->type() == Type::kF16 ? out.width / kPanelRows * kPanelRows : 0;
    kernels_.from_halves(out[row], from, whole);  // the source of most quantizing, so worth a kernel
    llamacore::dequantize(*matrix.format, out[row] + whole, from + matrix.format->bytes(whole),
                          out.width - whole);
  });
}

}  // namespace llamacore
