#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "gpu/device.h"
#include "opencl/api.h"

namespace llamacore::cl {

// discovery.cpp. Throws DeviceError if there is no driver.
const std::vector<DeviceInfo>& find_devices();

class OpenClDevice final : public Device {
 public:
  OpenClDevice(const DeviceInfo& info, const std::filesystem::path& cache_folder);

  // device.cpp
  std::shared_ptr<DeviceMemory> allocate(size_t bytes) override;
  void write(DeviceMemory& to, size_t offset, const void* from, size_t bytes) override;
  void read(void* to, const DeviceMemory& from, size_t offset, size_t bytes) override;
  void copy(DeviceMemory& to, size_t to_offset, const DeviceMemory& from, size_t offset,
            size_t bytes) override;
  void launch(Kernel& kernel, size_t groups_x, size_t groups_y, std::initializer_list<DeviceMemory*> buffers,
              std::span<const std::byte> args) override;
  void pace() override;
  void wait() override;

  // clblast.cpp
  std::string sgemm_obstacle() override;
  void sgemm(const Sgemm& gemm) override;

 private:
  class Buffer;

  static Handle handle_of(const DeviceMemory& memory);

  // programs.cpp
  void* compile(const Program& wanted) override;
  Handle built(Handle program, const Program& wanted, std::string* log) const;

  Handle device_, context_, queue_;

  std::mutex queue_mutex_;
  std::deque<std::vector<std::byte>> unsent_;  // what queued writes will read
  Handle marker_ = nullptr;
};

}  // namespace llamacore::cl
