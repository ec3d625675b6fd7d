#pragma once

#include <mutex>
#include <vector>

#include "gpu/device.h"
#include "metal/queue.h"

namespace llamacore::mtl {

// discovery.cpp. Throws DeviceError if there is none.
const std::vector<DeviceInfo>& find_devices();

class MetalDevice final : public Device {
 public:
  MetalDevice(const DeviceInfo& info, const std::filesystem::path& cache_folder);

  // device.cpp
  std::shared_ptr<DeviceMemory> allocate(size_t bytes) override;
  void write(DeviceMemory& to, size_t offset, const void* from, size_t bytes) override;
  void read(void* to, const DeviceMemory& from, size_t offset, size_t bytes) override;
  void copy(DeviceMemory& to, size_t to_offset, const DeviceMemory& from, size_t offset,
            size_t bytes) override;
  void launch(Kernel& kernel, size_t groups_x, size_t groups_y, std::initializer_list<DeviceMemory*> buffers,
              std::span<const std::byte> args) override;
  // A long prompt thus has a command buffer for each layer, and the system's watchdog sees none run for long.
  void pace() override { wait(); }
  void wait() override;

 private:
  struct Buffer;

  Owned storage(size_t bytes, Uint mode) const;
  // Notes that the open command buffer uses it.
  Id use(const DeviceMemory& memory) const;

  // programs.cpp
  void* compile(const Program& program) override;

  Id device_;
  Owned placeholder_;  // its parts stand for unused buffers, since every parameter must have one
  std::mutex mutex_;
  Queue queue_;
};

}  // namespace llamacore::mtl
