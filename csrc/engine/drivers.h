// The GPU drivers, and a device that one of them has opened.
#pragma once

#include <filesystem>

#include "gpu/gpu_backend.h"

namespace llamacore {

struct Driver {
  // GPUs with memory of their own come first, then other GPUs. Throws DeviceError if there is none.
  std::vector<DeviceInfo> devices() const;
  // A device is opened once, and lasts as long as the process: at exit, its driver may be gone before we are.
  Device& open(size_t index, const std::filesystem::path& cache_folder) const;

  std::string_view name;
  bool (*may_exist)();  // on this system, so that "auto" should try it
  const std::vector<DeviceInfo>& (*find)();
  std::unique_ptr<Device> (*create)(const DeviceInfo& info, const std::filesystem::path& cache_folder);
  // For a driver that needs an optional package. Each has glob patterns, with spaces between them.
  std::string_view libraries;  // that pip installs, and that must be loaded first
  std::string_view nodes;      // in /dev, of a GPU that it may serve
};

// In the order in which "auto" tries them.
std::span<const Driver> drivers();
const Driver& driver_named(std::string_view name);

struct Gpu {
  std::unique_ptr<GpuBackend> backend() const;
  // How many times as fast as the CPU it multiplies, as the geometric mean for one token and for a prompt.
  // Nothing if it cannot. It is kept on disk, so that every run makes the same choice.
  std::optional<double> speedup() const;

  Device* device;
  GpuOptions options;
  std::string isa;  // of the CPU that checks it
};

}  // namespace llamacore
