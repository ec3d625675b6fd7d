// The GPU back end's weights: loading them, and decoding rows.
#include <algorithm>
#include <cmath>

#include "base/bits.h"
#include "base/buffer.h"
#include "gpu/gpu_backend.h"

namespace llamacore {
namespace {

constexpr size_t kSlabBytes = size_t{32} << 20;  // packed and sent at once
// For activations, the driver, and whatever else uses the device.
constexpr size_t kMostReserved = size_t{1} << 30;

int panels_of(const Matrix& matrix) { return ceil_div<int>(matrix.rows, PANEL_ROWS); }

}  // namespace

size_t GpuBackend::bytes_for(const Stack& stack) const {
  const TileFormat& tiles = tile_format(*stack[0]->format);
  return stack.size() * panels_of(*stack[0]) * tiles.panel_bytes(stack[0]->cols) +
         tiles.trailer(stack[0]->cols, info_.tensor_cores).size();
}

size_t GpuBackend::free_bytes() const {
  const size_t usable = info_.memory - std::min(kMostReserved, info_.memory / 4);
  return usable - std::min(usable, device_.used_bytes());
}

// Drivers round a buffer up to megabytes, so each holds as many stacks as it can.
void GpuBackend::load(const std::vector<Stack>& stacks) {
  const auto padded_bytes = [&](size_t i) { return round_up<size_t>(bytes_for(stacks[i]), 256); };
  for (size_t first = 0, end = 0; first < stacks.size(); first = end) {
    size_t bytes = padded_bytes(end++);
    while (end < stacks.size() &&
           bytes + padded_bytes(end) <= std::min<size_t>(info_.largest_buffer, UINT32_MAX))
      bytes += padded_bytes(end++);
    const std::shared_ptr<DeviceMemory> memory = device_.allocate(bytes);
    for (size_t i = first, offset = 0; i < end; offset += padded_bytes(i++)) fill(stacks[i], memory, offset);
  }
}

void GpuBackend::fill(const Stack& stack, std::shared_ptr<DeviceMemory> memory, size_t offset) {
  const Matrix& shape = *stack[0];
  Resident out{std::move(memory), static_cast<unsigned>(offset / 16), &tile_format(*shape.format), 1};
  const size_t panel_bytes = out.tiles->panel_bytes(shape.cols);
  const size_t each = panels_of(shape), all = stack.size() * each,
               step = std::max<size_t>(kSlabBytes / panel_bytes, 1);
  std::vector<Buffer> copies(pool_.threads());
  std::vector<float> largest(pool_.threads());
  const Memory slab = allocate(std::min(step, all) * panel_bytes);

  for (size_t first = 0; first < all; first += step) {
    const size_t count = std::min(step, all - first);
    pool_.run(static_cast<int>(count), [&](int index, int thread) {
      const Matrix& matrix = *stack[(first + index) / each];
      const auto panel = static_cast<int>((first + index) % each);
      const int rows = std::min<int>(PANEL_ROWS, matrix.rows - panel * PANEL_ROWS);
      const uint8_t* source = matrix.read_rows(panel * PANEL_ROWS, rows, copies[thread]);
      largest[thread] = std::max(largest[thread], pack_tiles(slab.get() + index * panel_bytes, *matrix.format,
                                                             source, rows, matrix.cols, all - first - index));
    });
    device_.write(*out.memory, offset + first * panel_bytes, slab.get(), count * panel_bytes);
  }
  const std::vector<uint8_t> trailer = out.tiles->trailer(shape.cols, info_.tensor_cores);
  if (!trailer.empty())
    device_.write(*out.memory, offset + all * panel_bytes, trailer.data(), trailer.size());
  device_.wait();
  // The bound goes to the top of float16's range. A scale is also multiplied by 2^24 (half_weights.cl).
  if (const float bound = std::ranges::max(largest); bound > 0)
    out.f16_scale =
        std::ldexp(1.0F, std::clamp((out.tiles->bits > 8 ? 15 : -9) - std::ilogb(bound), -126, 100));
  const auto resident = std::make_shared<Resident>(std::move(out));
  for (const Matrix* matrix : stack) matrix->resident = resident;
}

void GpuBackend::dequantize_rows(Rows out, const Matrix& table, int first, DeviceMemory* list) {
  const TileFormat& tiles = *table.resident->tiles;
  const GatherArgs args{at(out), table.resident->start, table.cols,
                        static_cast<unsigned>(tiles.panel_bytes(table.cols)), first};
  launch(device_.kernel({"gather", 128, tiles.defines()}), out.count, 1,
         {out.memory, table.resident->memory.get(), list}, args);
}

void GpuBackend::gather(Rows out, const Matrix& table, std::span<const int32_t> rows) {
  rows.size() == 1 ? dequantize_rows(out, table, rows[0], nullptr)
                   : dequantize_rows(out, table, -1, list(rows));
}

}  // namespace llamacore
