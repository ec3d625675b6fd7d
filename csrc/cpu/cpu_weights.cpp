// The CPU back end's weights: packing them, and finding a panel or a row.
#include <algorithm>

#include "base/bits.h"
#include "cpu/cpu_backend.h"
#include "cpu/panel.h"

namespace llamacore {
namespace {

size_t panel_bytes(const Matrix& matrix) { return kPanelRows * matrix.row_bytes(); }
int rows_in_panel(const Matrix& matrix, int index) {
  return std::min(kPanelRows, matrix.rows - index * kPanelRows);
}
size_t packed_bytes(const Matrix& matrix) {
  return round_up<size_t>(ceil_div(matrix.rows, kPanelRows) * panel_bytes(matrix), 64);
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
    pool_.run(ceil_div(matrix.rows, kPanelRows), [&](int index, int thread) {
      const int rows = rows_in_panel(matrix, index);
      const uint8_t* source = matrix.read_rows(index * kPanelRows, rows, scratch_[thread].weights);
      pack_panel(next + index * panel_bytes(matrix), *matrix.format, source, rows, matrix.row_bytes());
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

// Mapped weights are packed on the fly into the thread's scratch buffer, which its next call overwrites.
Panels CpuBackend::panels(const Matrix& matrix, Group group, int thread) {
  const size_t bytes = panel_bytes(matrix);
  Panels out{group.count, group.ahead, {}};
  for (int p = 0; p < group.count; ++p) {
    const int index = group.index(p);
    if (matrix.packed != nullptr) {
      out.start[p] = matrix.packed + index * bytes;
      continue;
    }
    uint8_t* panel = scratch_[thread].weights.get<uint8_t>(group.count * bytes) + p * bytes;
    const MappedRead reading(matrix.file.get());
    pack_panel(panel, *matrix.format, matrix.source + index * bytes, rows_in_panel(matrix, index),
               matrix.row_bytes());
    out.start[p] = panel;
  }
  return out;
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
