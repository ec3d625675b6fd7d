#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

#include "cuda/graphs.h"
#include "gpu/device.h"

namespace llamacore::cuda {

// What a DeviceInfo's handle points to.
struct Found {
  int device;
  int capability;  // ten times the compute capability
};

// discovery.cpp. Throws DeviceError if there is no driver, device or compiler.
const std::vector<DeviceInfo>& find_devices();

// It works in the device's primary context, which it shares with libraries such as torch, on its own stream.
class CudaDevice final : public Device {
 public:
  CudaDevice(const DeviceInfo& info, const std::filesystem::path& cache_folder);

  size_t free_memory() override;
  std::shared_ptr<DeviceMemory> allocate(size_t bytes) override;
  std::shared_ptr<uint8_t> allocate_pinned(size_t bytes) override;
  void write(DeviceMemory& to, size_t offset, const void* from, size_t bytes) override;
  void read(void* to, const DeviceMemory& from, size_t offset, size_t bytes) override;
  void copy(DeviceMemory& to, size_t to_offset, const DeviceMemory& from, size_t offset,
            size_t bytes) override;
  void launch(Kernel& kernel, size_t groups_x, size_t groups_y, std::initializer_list<DeviceMemory*> buffers,
              std::span<const std::byte> args) override;
  void pace() override;
  void wait() override;

 private:
  class Buffer;

  static Address address_of(const DeviceMemory& memory);
  void* compile(const Program& program) override;
  bool compiles_in_parallel() const override { return true; }
  void report_lost_launches();
  template <class Work>
  void after_launches(const char* doing, const Work& work);
  void release(const std::function<void()>& free) noexcept;

  const Found& found_;
  Handle context_ = nullptr, stream_ = nullptr;
  std::array<Handle, 2> markers_{};  // of the last two calls of `pace`
  std::atomic<unsigned> paces_ = 0;
  std::deque<Function> functions_;

  std::mutex queue_mutex_;
  GraphQueue queue_;
  // Launches that could not be submitted may be any thread's, so each of those is told at its next call.
  std::set<std::thread::id> launchers_, untold_;
  std::exception_ptr failure_;
};

}  // namespace llamacore::cuda
