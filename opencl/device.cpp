// An OpenCL device's memory and queue.
#include "opencl/device.h"

#include <array>
#include <utility>

#include "base/error.h"

namespace llamacore::cl {

class OpenClDevice::Buffer final : public DeviceMemory {
 public:
  Buffer(Handle memory, size_t size, std::atomic<size_t>& used)
      : DeviceMemory(size, used), handle(memory), release_(api().ReleaseMemObject) {}
  ~Buffer() override {
    if (!drivers_inherited()) release_(handle);
  }

  const Handle handle;

 private:
  Int (*release_)(Handle);
};

Handle OpenClDevice::handle_of(const DeviceMemory& memory) {
  return static_cast<const Buffer&>(memory).handle;
}

OpenClDevice::OpenClDevice(const DeviceInfo& info, const std::filesystem::path& cache_folder)
    : Device(info, cache_folder), device_(static_cast<Handle>(info.handle)) {
  Int status = 0;
  context_ = api().CreateContext(nullptr, 1, &device_, nullptr, nullptr, &status);
  check(status, "CreateContext");
  queue_ = api().CreateCommandQueue(context_, device_, 0, &status);
  check(status, "CreateCommandQueue");
}

// Drivers allocate lazily, and report a lack of memory only on first use. So one byte is written at once.
std::shared_ptr<DeviceMemory> OpenClDevice::allocate(size_t bytes) {
  Int status = 0;
  const Handle handle = api().CreateBuffer(context_, kReadWrite, bytes, nullptr, &status);
  const std::shared_ptr<Buffer> buffer =
      status == 0 ? std::make_shared<Buffer>(handle, bytes, used_) : nullptr;
  const char zero = 0;
  if (status == 0) status = api().EnqueueWriteBuffer(queue_, handle, 1, 0, 1, &zero, 0, nullptr, nullptr);
  if (status != 0) {
    fail<OutOfMemoryError>("the device refused ", bytes, " bytes of memory beside the ", used_.load(),
                           " in use (OpenCL error ", status, ")");
  }
  return buffer;
}

void OpenClDevice::write(DeviceMemory& to, size_t offset, const void* from, size_t bytes) {
  const Api& cl = api();
  if (bytes == 0) return;
  const std::scoped_lock lock(queue_mutex_);
  const bool waits = bytes > kMostQueuedBytes || unsent_.size() >= 64;
  if (const auto* first = static_cast<const std::byte*>(from); !waits)
    from = unsent_.emplace_back(first, first + bytes).data();
  check(cl.EnqueueWriteBuffer(queue_, handle_of(to), waits ? 1 : 0, offset, bytes, from, 0, nullptr, nullptr),
        "EnqueueWriteBuffer");
  if (!waits) return;
  check(cl.Finish(queue_), "Finish");
  unsent_.clear();
}

void OpenClDevice::read(void* to, const DeviceMemory& from, size_t offset, size_t bytes) {
  const Api& cl = api();
  if (bytes == 0) return;
  const std::scoped_lock lock(queue_mutex_);
  check(cl.EnqueueReadBuffer(queue_, handle_of(from), 1, offset, bytes, to, 0, nullptr, nullptr),
        "EnqueueReadBuffer");
  unsent_.clear();
}

void OpenClDevice::copy(DeviceMemory& to, size_t to_offset, const DeviceMemory& from, size_t offset,
                        size_t bytes) {
  check(api().EnqueueCopyBuffer(queue_, handle_of(from), handle_of(to), offset, to_offset, bytes, 0, nullptr,
                                nullptr),
        "EnqueueCopyBuffer");
}

void OpenClDevice::launch(Kernel& kernel, size_t groups_x, size_t groups_y,
                          std::initializer_list<DeviceMemory*> buffers, std::span<const std::byte> args) {
  const Api& cl = api();
  const std::scoped_lock lock(queue_mutex_);
  const auto compiled = static_cast<Handle>(kernel.handle);
  Uint index = 0;
  for (const DeviceMemory* buffer : buffers) {
    const Handle handle = buffer != nullptr ? handle_of(*buffer) : nullptr;
    check(cl.SetKernelArg(compiled, index++, sizeof(Handle), static_cast<const void*>(&handle)),
          "SetKernelArg");
  }
  check(cl.SetKernelArg(compiled, index, args.size(), args.data()), "SetKernelArg");
  const std::array<size_t, 2> all{groups_x * kernel.threads, groups_y}, group{kernel.threads, 1};
  check(cl.EnqueueNDRangeKernel(queue_, compiled, 2, nullptr, all.data(), group.data(), 0, nullptr, nullptr),
        "EnqueueNDRangeKernel");
}

void OpenClDevice::pace() {
  const Api& cl = api();
  Handle marker = nullptr;
  {
    const std::scoped_lock lock(queue_mutex_);
    check(cl.EnqueueMarkerWithWaitList(queue_, 0, nullptr, &marker), "EnqueueMarkerWithWaitList");
    std::swap(marker, marker_);
  }
  cl.Flush(queue_);
  if (marker == nullptr) return;
  const Int status = cl.WaitForEvents(1, &marker);
  cl.ReleaseEvent(marker);
  check(status, "WaitForEvents");
}

void OpenClDevice::wait() { check(api().Finish(queue_), "Finish"); }

}  // namespace llamacore::cl
