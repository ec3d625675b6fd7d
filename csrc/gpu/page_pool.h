// A device's KV cache: a buffer for each layer, in which each slot holds a page of 32 positions.
// Recurrent states have a pool of the same kind, with a state in each slot.
//
// A position has all heads' key codes, then their value codes, and for quantized types the blocks' float16
// scales in the same order. It is padded to 16 bytes.
#pragma once

#include <mutex>
#include <vector>

#include "base/bits.h"
#include "gpu/device.h"
#include "kv/sequence.h"

namespace llamacore {

inline size_t position_bytes(size_t page_bytes) { return round_up<size_t>(page_bytes / kPageTokens, 16); }
inline size_t slot_bytes(size_t page_bytes) { return kPageTokens * position_bytes(page_bytes); }

class DevicePages final : public PagePool {
 public:
  // `memory` is how much of the device's may be in use, by this pool and all else.
  DevicePages(Device& device, size_t memory, const std::vector<size_t>& layer_bytes);

  void reserve(int slots) override;
  int take() override;
  void give_back(int slot) override;
  void copy(int to, int from) override;
  void transfer(size_t layer, int slot, std::span<uint8_t> bytes, bool to_cache) override;

  // Calls work(memory). Resizing replaces the buffers, and waits for this.
  template <class Work>
  void with_layer(size_t layer, const Work& work) {
    const std::scoped_lock lock(mutex_);
    work(*layers_[layer].memory);
  }

 private:
  struct Buffer {
    size_t slot_bytes;
    std::shared_ptr<DeviceMemory> memory;
  };

  void grow(size_t missing);
  void shrink(size_t wanted);
  void reallocate(size_t slots);
  void trim();

  Device& device_;
  size_t memory_, slot_bytes_ = 0, most_spare_ = 0;  // the last in slots
  std::mutex mutex_;
  std::vector<Buffer> layers_;
  std::vector<uint8_t> taken_;  // for each slot
  size_t free_ = 0;
};

// Calls work(memory) with the buffer of the layer's keys and values.
template <class Work>
void with_cache(const Attention& attention, const Sequence& sequence, const Work& work) {
  static_cast<DevicePages&>(*sequence.page_table(attention).shape().pool)
      .with_layer(sequence.layout().offsets[attention.owner], work);
}

}  // namespace llamacore
