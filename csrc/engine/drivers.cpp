#include "engine/drivers.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "cpu/dispatch.h"
#include "cuda/device.h"
#include "gpu/probes.h"
#include "metal/device.h"
#include "opencl/device.h"

namespace llamacore {
namespace {

template <class Kind>
std::unique_ptr<Device> create_device(const DeviceInfo& info, const std::filesystem::path& cache_folder) {
  return std::make_unique<Kind>(info, cache_folder);
}

constexpr auto kDrivers = std::to_array<Driver>({
    {"metal", [] { return kOnMacOs || std::getenv("LLAMACORE_METAL_LIBRARY") != nullptr; }, mtl::find_devices,
     create_device<mtl::MetalDevice>, "", ""},
    // WSL2 shows any GPU as dxg. It has no OpenCL for NVIDIA's, and neither have many containers.
    {"cuda", [] { return !kOnMacOs; }, cuda::find_devices, create_device<cuda::CudaDevice>,
     "nvidia/*/lib/libnvrtc-builtins.so.* nvidia/*/lib/libnvrtc.so.* nvidia/*/bin/**/nvrtc*64_*.dll",
     "nvidiactl dxg"},
    {"opencl", [] { return true; }, cl::find_devices, create_device<cl::OpenClDevice>, "", ""},
});

}  // namespace

std::vector<DeviceInfo> Driver::devices() const {
  std::vector<DeviceInfo> ranked;
  const auto rank = [](const DeviceInfo& d) { return std::tuple(d.gpu, !d.shares_memory, d.memory); };
  for (const DeviceInfo& info : find())
    ranked.insert(std::ranges::upper_bound(ranked, rank(info), std::greater(), rank), info);
  return ranked;
}

Device& Driver::open(size_t index, const std::filesystem::path& cache_folder) const {
  static std::mutex mutex;
  static auto& opened = *new std::map<const void*, std::unique_ptr<Device>>();
  const DeviceInfo info = devices().at(index);
  const std::scoped_lock lock(mutex);
  if (!opened[info.handle]) opened[info.handle] = create(info, cache_folder);
  return *opened[info.handle];
}

std::span<const Driver> drivers() { return kDrivers; }

const Driver& driver_named(std::string_view name) {
  for (const Driver& driver : kDrivers) {
    if (driver.name == name) return driver;
  }
  fail<std::invalid_argument>("there is no driver '", name, "'");
}

std::unique_ptr<GpuBackend> Gpu::backend() const {
  return std::make_unique<GpuBackend>(*device, options,
                                      std::make_shared<CpuBackend>(kernel_set_named(isa), 1));
}

std::optional<double> Gpu::speedup() const {
  const std::string key = text("speedup, version 1: ", isa, " ", options.threads, " ", options.tuned);
  if (const std::string known = device->recall(key); !known.empty()) return std::stod(known) / 1000;
  CpuBackend cpu(kernel_set_named(isa), options.threads);
  const std::unique_ptr<GpuBackend> gpu = backend();
  if (gpu->obstacle(format_named("Q4_0"))) return {};
  const auto ratio = [&](int size, int tokens) {
    return time_matmul(cpu, size, tokens) / time_matmul(*gpu, size, tokens);
  };
  const long thousandths = std::lround(1000 * std::sqrt(ratio(8192, 1) * ratio(4096, 64)));
  device->remember(key, text(thousandths));
  return static_cast<double>(thousandths) / 1000;
}

}  // namespace llamacore
