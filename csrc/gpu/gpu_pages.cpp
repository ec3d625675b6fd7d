// The GPU back end's KV cache pools, and the conversion of their pages to and from saved contexts.
#include <algorithm>

#include "gpu/gpu_backend.h"
#include "gpu/page_pool.h"

namespace llamacore {
namespace {

// Calls move(offset on the device, offset when saved, bytes) for every part of a position.
template <class Move>
void for_parts(const Attention& attention, CacheTypes types, const Move& move) {
  const HeadShape shape(attention, types);
  const auto heads = static_cast<size_t>(attention.kv_heads);
  const std::array<size_t, 2> blocks{static_cast<size_t>(shape.key_size / kCacheBlock),
                                     static_cast<size_t>(shape.value_size / kCacheBlock)};
  const std::array<size_t, 2> row{size_t{4} * shape.key_bits, size_t{4} * shape.value_bits};
  const std::array<size_t, 2> scale{shape.key_bits < 16 ? 2U : 0U, shape.value_bits < 16 ? 2U : 0U};
  std::array<size_t, 2> codes{0, heads * blocks[0] * row[0]}, scales{};
  scales[0] = codes[1] + heads * blocks[1] * row[1];
  scales[1] = scales[0] + heads * blocks[0] * scale[0];
  for (size_t saved = 0, part = 0; part < 2 * heads; ++part) {
    for (size_t block = 0, i = part % 2; block < blocks[i]; ++block) {
      move(scales[i], saved, scale[i]);
      move(codes[i], saved + scale[i], row[i]);
      scales[i] += scale[i], codes[i] += row[i], saved += scale[i] + row[i];
    }
  }
}

// Calls visit(memory, offset, bytes of a position, positions) for those of each page.
template <class Visitor>
void for_pages(const Attention& attention, const Sequence& sequence, Positions all, const Visitor& visit) {
  const PageTable& table = sequence.page_table(attention);
  const size_t bytes = position_bytes(layer_page_bytes(attention, sequence.layout().types));
  for (int done = 0, count = 0; done < all.count; done += count) {
    const int position = all.first + done, place = position % kPageTokens;
    count = std::min(kPageTokens - place, all.count - done);
    with_cache(attention, sequence, [&](DeviceMemory& memory) {
      visit(memory, (static_cast<size_t>(table.slot(position / kPageTokens)) * kPageTokens + place) * bytes,
            bytes, Positions{position, count, all.bytes + done * all.stride, all.stride});
    });
  }
}

}  // namespace

std::shared_ptr<PagePool> GpuBackend::page_pool(const std::vector<size_t>& layer_bytes) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<PagePool> pool = pools_[layer_bytes].lock();
  if (!pool) pools_[layer_bytes] = pool = std::make_shared<DevicePages>(device_, info_.memory, layer_bytes);
  if (pool != latest_pools_[0]) latest_pools_ = {pool, latest_pools_[0]};
  return pool;
}

void GpuBackend::read_positions(Positions out, const Attention& attention, const Sequence& sequence) const {
  for_pages(attention, sequence, out, [&](DeviceMemory& memory, size_t offset, size_t bytes, Positions some) {
    std::vector<uint8_t> page(some.count * bytes);
    device_.read(page.data(), memory, offset, page.size());
    for_parts(attention, sequence.layout().types, [&](size_t from, size_t to, size_t size) {
      for (int i = 0; i < some.count; ++i)
        std::memcpy(some.bytes + i * some.stride + to, page.data() + i * bytes + from, size);
    });
  });
}

void GpuBackend::write_positions(const Sequence& sequence, const Attention& attention, Positions in) const {
  for_pages(attention, sequence, in, [&](DeviceMemory& memory, size_t offset, size_t bytes, Positions some) {
    std::vector<uint8_t> page(some.count * bytes);
    for_parts(attention, sequence.layout().types, [&](size_t to, size_t from, size_t size) {
      for (int i = 0; i < some.count; ++i)
        std::memcpy(page.data() + i * bytes + to, some.bytes + i * some.stride + from, size);
    });
    device_.write(memory, offset, page.data(), page.size());
  });
  device_.wait();
}

}  // namespace llamacore
