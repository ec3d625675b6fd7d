// A Metal device's memory and launches.
//
// With unified memory, buffers are shared, and the host reads and writes them where they lie. A card's are
// private, and reached through a shared staging buffer.
#include "metal/device.h"

#include <cstring>

#include "base/error.h"
#include "metal/api.h"

namespace llamacore::mtl {
namespace {

constexpr size_t kMostBuffers = 31, kUnusedBytes = 256;

}  // namespace

struct MetalDevice::Buffer final : DeviceMemory {
  Buffer(Owned buffer, size_t size, std::atomic<size_t>& used)
      : DeviceMemory(size, used), handle(std::move(buffer)) {}

  Owned handle;  // a command buffer holds on to those that it uses
  mutable uint64_t last_use = 0;
};

MetalDevice::MetalDevice(const DeviceInfo& info, const std::filesystem::path& cache_folder)
    : Device(info, cache_folder), device_(static_cast<Id>(info.handle)), queue_(device_) {
  const AutoreleasePool pool;
  placeholder_ = storage(kMostBuffers * kUnusedBytes, kPrivateStorage);
}

Owned MetalDevice::storage(size_t bytes, Uint mode) const {
  Owned buffer(bytes <= info().largest_buffer ? new_buffer(device_, bytes, mode) : nullptr);
  if (buffer == nullptr)
    fail<OutOfMemoryError>("the device refused ", bytes, " bytes of memory beside the ", used_bytes(),
                           " in use");
  return buffer;
}

Id MetalDevice::use(const DeviceMemory& memory) const {
  const auto& buffer = static_cast<const Buffer&>(memory);
  buffer.last_use = queue_.open_number();
  return buffer.handle;
}

// Metal hands out more than the working set, and then fails command buffers or swaps.
std::shared_ptr<DeviceMemory> MetalDevice::allocate(size_t bytes) {
  const AutoreleasePool pool;
  const std::scoped_lock lock(mutex_);
  if (used_bytes() + bytes > info().memory) {
    fail<OutOfMemoryError>("the device refused ", bytes, " bytes of memory: ", used_bytes(),
                           " of its working set of ", info().memory, " are in use");
  }
  return std::make_shared<Buffer>(storage(bytes, info().shares_memory ? kSharedStorage : kPrivateStorage),
                                  bytes, used_);
}

void MetalDevice::write(DeviceMemory& to, size_t offset, const void* from, size_t bytes) {
  const AutoreleasePool pool;
  if (bytes == 0) return;
  const std::scoped_lock lock(mutex_);
  const auto& buffer = static_cast<const Buffer&>(to);
  if (info().shares_memory && buffer.last_use < queue_.open_number()) {
    std::memcpy(static_cast<std::byte*>(contents(buffer.handle)) + offset, from, bytes);
    return;
  }
  const Owned staging = storage(bytes, kSharedStorage);
  std::memcpy(contents(staging), from, bytes);
  copy_buffer(queue_.blit(), staging, 0, use(to), offset, bytes);
  if (bytes > kMostQueuedBytes) queue_.finish();
}

void MetalDevice::read(void* to, const DeviceMemory& from, size_t offset, size_t bytes) {
  const AutoreleasePool pool;
  if (bytes == 0) return;
  const std::scoped_lock lock(mutex_);
  if (info().shares_memory) {
    queue_.finish();
    std::memcpy(to, static_cast<std::byte*>(contents(static_cast<const Buffer&>(from).handle)) + offset,
                bytes);
    return;
  }
  const Owned staging = storage(bytes, kSharedStorage);
  copy_buffer(queue_.blit(), use(from), offset, staging, 0, bytes);
  queue_.finish();
  std::memcpy(to, contents(staging), bytes);
}

void MetalDevice::copy(DeviceMemory& to, size_t to_offset, const DeviceMemory& from, size_t offset,
                       size_t bytes) {
  const AutoreleasePool pool;
  const std::scoped_lock lock(mutex_);
  copy_buffer(queue_.blit(), use(from), offset, use(to), to_offset, bytes);
}

void MetalDevice::launch(Kernel& kernel, size_t groups_x, size_t groups_y,
                         std::initializer_list<DeviceMemory*> buffers, std::span<const std::byte> args) {
  const AutoreleasePool pool;
  const std::scoped_lock lock(mutex_);
  const Id encoder = queue_.compute();
  set_pipeline(encoder, static_cast<Id>(kernel.handle));
  Uint index = 0;
  for (const DeviceMemory* buffer : buffers) {
    buffer != nullptr ? set_buffer(encoder, use(*buffer), 0, index)
                      : set_buffer(encoder, placeholder_, index * kUnusedBytes, index);
    ++index;
  }
  set_bytes(encoder, args.data(), args.size(), index);
  dispatch(encoder, {groups_x, groups_y, 1}, {kernel.threads, 1, 1});
}

void MetalDevice::wait() {
  const AutoreleasePool pool;
  const std::scoped_lock lock(mutex_);
  queue_.finish();
}

}  // namespace llamacore::mtl
