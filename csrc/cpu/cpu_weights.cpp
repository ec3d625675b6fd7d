// The CPU back end's weights: packing them, and reading panels or rows, packed or mapped.
#include <algorithm>
#include <cstring>

#include "base/bits.h"
#include "cpu/cpu_backend.h"
#include "cpu/panel_order.h"

namespace llamacore {
namespace {

size_t panel_bytes(const Matrix& matrix) { return kPanelRows * matrix.row_bytes(); }
int rows_in_panel(const Matrix& matrix, int index) {
  return std::min(kPanelRows, matrix.rows - index * kPanelRows);
}
size_t packed_bytes(const Matrix& matrix) {
  return round_up<size_t>(ceil_div(matrix.rows, kPanelRows) * panel_bytes(matrix), 64);
}

// A whole panel's rows, of which those after the first `count` are zeros.
const uint8_t* padded(const uint8_t* rows, int count, size_t row_bytes, Buffer& scratch) {
  if (count == kPanelRows) return rows;
  auto* all = scratch.get<uint8_t>(kPanelRows * row_bytes);
  std::fill(std::copy_n(rows, count * row_bytes, all), all + kPanelRows * row_bytes, 0);
  return all;
}

// Recovers one row of a panel as GGUF stores it.
void unpack_row(uint8_t* out, const Format& format, const uint8_t* panel, int row, size_t row_bytes) {
  const PanelOrder order = panel_order(format.type());
  for (size_t block = 0; block < row_bytes; block += format.block_bytes) {
    for (const Field& field : order.fields) {
      if (field.bytes == 0) break;
      const size_t size = size_of(field.unit);
      for (size_t at = 0; at < static_cast<size_t>(field.bytes); at += size, panel += kPanelRows * size) {
        uint8_t* to = out + block + field.offset + at;
        std::memcpy(to, panel + row * size, size);
        if (size == 4) write_as(to, from_panel(read_as<uint32_t>(to), field.unit));
      }
    }
  }
}

}  // namespace

CpuBackend::CpuBackend(const KernelSet& kernels, int threads, bool rounded)
    : kernels_(kernels), rounded_(rounded), pool_(threads), scratch_(threads) {}

Memory CpuBackend::pack(std::span<Matrix* const> matrices, const std::function<void(size_t)>& progress) {
  size_t total = 0;
  for (const Matrix* matrix : matrices) total += packed_bytes(*matrix);
  Memory memory = allocate(total);

  uint8_t* next = memory.get();
  for (Matrix* each : matrices) {
    Matrix& matrix = *each;
    const Packer packer = kernels_.packer(matrix.format->type());
    const size_t row_bytes = matrix.row_bytes();
    pool_.run(ceil_div(matrix.rows, kPanelRows), [&](int index, int thread) {
      const int rows = rows_in_panel(matrix, index);
      const uint8_t* source = matrix.read_rows(index * kPanelRows, rows, scratch_[thread].weights);
      source = padded(source, rows, row_bytes, scratch_[thread].padding);
      packer(next + index * panel_bytes(matrix), source, row_bytes, row_bytes,
             reinterpret_cast<uintptr_t>(source));
    });
    matrix.packed = next;
    matrix.source = nullptr;
    matrix.file = nullptr;
    matrix.storage = nullptr;
    next += packed_bytes(matrix);
    progress(matrix.bytes());
  }
  return memory;
}

// Mapped weights are packed a few columns at a time, so that the copy never leaves the first-level cache.
// Meanwhile the same share of the next panel is prefetched, in the order in which it lies in the file.
void CpuBackend::multiply_panels(float* out, const Operand& operand, Group group, int tokens, int thread) {
  const Matrix& matrix = *operand.linear->weight;
  const size_t bytes = panel_bytes(matrix), row_bytes = matrix.row_bytes();
  Panels panels;  // NOLINT(*-member-init): only `count` of the arrays' items are read
  panels.count = group.count, panels.column = 0;
  if (matrix.packed != nullptr) {
    for (int p = 0; p < group.count; ++p)
      panels.start[p] = matrix.packed + group.index(p) * bytes, panels.ahead[p] = group.ahead;
    return operand.kernel->multiply(out, panels, operand.input, tokens, matrix.cols);
  }

  const Packer packer = kernels_.packer(matrix.format->type());
  const size_t part = matrix.format->bytes(kPartColumns);
  const size_t to_next = (group.step == 1 ? group.count : 1) * bytes;
  uint8_t* copies = scratch_[thread].weights.get<uint8_t>(group.count * kPanelRows * part);
  const MappedRead reading(matrix.file.get());
  const int last = group.index(group.count - 1);
  const uint8_t* last_rows =
      padded(matrix.source + last * bytes, rows_in_panel(matrix, last), row_bytes, scratch_[thread].padding);
  size_t at = 0;
  do {
    for (int p = 0; p < group.count; ++p) {
      const uint8_t* rows = p + 1 < group.count ? matrix.source + group.index(p) * bytes : last_rows;
      uint8_t* copy = copies + p * kPanelRows * part;
      const uintptr_t next = reinterpret_cast<uintptr_t>(rows) + to_next + kPanelRows * at;
      packer(copy, rows + at, row_bytes, std::min(part, row_bytes - at), next);
      panels.start[p] = copy, panels.ahead[p] = next - reinterpret_cast<uintptr_t>(copy);
    }
    operand.kernel->multiply(out, panels, operand.input, tokens,
                             std::min(kPartColumns, matrix.cols - panels.column));
    panels.column += kPartColumns, at += part;
  } while (at < row_bytes);
}

void CpuBackend::gather(Rows out, const Matrix& table, std::span<const int32_t> rows) {
  pool_.run(out.count, [&](int token, int thread) {
    const int row = rows[token];
    if (table.packed == nullptr) {
      const MappedRead reading(table.file.get());
      return llamacore::dequantize(*table.format, out[token], table.source + row * table.row_bytes(),
                                   table.cols);
    }
    auto* bytes = scratch_[thread].weights.get<uint8_t>(table.row_bytes());
    unpack_row(bytes, *table.format, table.packed + row / kPanelRows * panel_bytes(table), row % kPanelRows,
               table.row_bytes());
    llamacore::dequantize(*table.format, out[token], bytes, table.cols);
  });
}

}  // namespace llamacore
