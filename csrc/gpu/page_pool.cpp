#include "gpu/page_pool.h"

#include <algorithm>

#include "base/error.h"

namespace llamacore {
namespace {

// The pool doubles, but takes at most the larger of these two more than was asked for, within a 128th and a
// 16th of the memory. It shrinks once twice as much lies unused at its end. It starts with the smaller of the
// two.
constexpr size_t kSpareBytes = size_t{192} << 20, kSpareSlots = 16;

}  // namespace

DevicePages::DevicePages(Device& device, size_t memory, const std::vector<size_t>& layer_bytes)
    : device_(device), memory_(memory) {
  for (const size_t bytes : layer_bytes) {
    layers_.push_back({slot_bytes(bytes), nullptr});
    slot_bytes_ += layers_.back().slot_bytes;
  }
  most_spare_ = ceil_div(
      std::min(std::max({kSpareBytes, kSpareSlots * slot_bytes_, memory / 128}), memory / 16), slot_bytes_);
}

// One layer moves at a time, so this needs little more memory than the larger of the two sizes.
void DevicePages::reallocate(size_t slots) {
  for (Buffer& layer : layers_) {
    if (layer.memory && layer.memory->bytes == slots * layer.slot_bytes) continue;
    std::shared_ptr<DeviceMemory> resized = device_.allocate(slots * layer.slot_bytes);
    if (!taken_.empty()) device_.copy(*resized, 0, *layer.memory, 0, taken_.size() * layer.slot_bytes);
    device_.wait();
    layer.memory = std::move(resized);
  }
}

// Gives back the memory beyond the slots that there are.
void DevicePages::trim() {
  if (taken_.empty()) {
    for (Buffer& layer : layers_) layer.memory = nullptr;
    return;
  }
  try {
    reallocate(taken_.size());
  } catch (const OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): the larger buffers still serve
  }
}

void DevicePages::grow(size_t missing) {
  const size_t had = taken_.size();
  const size_t most =
      device_.info().largest_buffer / std::ranges::max(layers_, {}, &Buffer::slot_bytes).slot_bytes;
  if (had + missing > most) {
    fail<OutOfMemoryError>("the device's largest buffer holds a layer's keys and values for ",
                           most * kPageTokens, " tokens, or ", most,
                           " of its recurrent states. Lower the context size, or use a quantized cache_type");
  }
  const size_t left = memory_ - std::min(device_.used_bytes(), memory_);
  const size_t first = std::min(kSpareSlots, ceil_div(kSpareBytes, slot_bytes_));
  const size_t spare = std::min({std::max(had, first), most_spare_, left / 2 / slot_bytes_});
  const size_t slots = std::min(had + std::max(missing, spare), most);
  try {
    reallocate(slots);
  } catch (const OutOfMemoryError&) {
    trim();  // or the layers that did grow would leave the device full
    throw;
  }
  taken_.resize(slots);
  free_ += slots - had;
}

// Pages never change their slot, so only the end can go. `take` keeps it clear by giving out the lowest.
void DevicePages::shrink(size_t wanted) {
  const auto unused = static_cast<size_t>(std::find(taken_.rbegin(), taken_.rend(), 1) - taken_.rbegin());
  if (unused <= wanted + 2 * most_spare_) return;
  const size_t dropped = unused - wanted - most_spare_;
  taken_.resize(taken_.size() - dropped);
  free_ -= dropped;
  trim();
}

void DevicePages::reserve(int slots) {
  enter_driver();
  const std::scoped_lock lock(mutex_);
  const auto wanted = static_cast<size_t>(slots);
  wanted > free_ ? grow(wanted - free_) : shrink(wanted);
}

int DevicePages::take() {
  const std::scoped_lock lock(mutex_);
  if (free_ == 0) grow(1);
  const auto slot = std::ranges::find(taken_, 0);
  *slot = 1, --free_;
  return static_cast<int>(slot - taken_.begin());
}

// A destructor calls this, so it can free buffers but cannot copy them.
void DevicePages::give_back(int slot) {
  if (drivers_inherited()) return;  // a thread of the parent may have held the lock
  const std::scoped_lock lock(mutex_);
  taken_[slot] = 0, ++free_;
  if (free_ < taken_.size() || free_ <= 2 * most_spare_) return;
  taken_.clear(), free_ = 0;
  trim();
}

void DevicePages::copy(int to, int from) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [bytes, memory] : layers_) device_.copy(*memory, to * bytes, *memory, from * bytes, bytes);
  device_.wait();
}

void DevicePages::transfer(size_t layer, int slot, std::span<uint8_t> bytes, bool to_cache) {
  enter_driver();
  const std::scoped_lock lock(mutex_);
  const auto& [stride, memory] = layers_[layer];
  if (!to_cache) return device_.read(bytes.data(), *memory, slot * stride, bytes.size());
  device_.write(*memory, slot * stride, bytes.data(), bytes.size());
  device_.wait();
}

}  // namespace llamacore
