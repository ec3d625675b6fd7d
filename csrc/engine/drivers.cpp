#include "engine/drivers.h"

#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "cpu/dispatch.h"
#include "gpu/probes.h"
#include "metal/discovery.h"
#include "opencl/discovery.h"

namespace llamacore {
namespace {

template <auto kFind>
std::vector<DeviceInfo> infos() {
  std::vector<DeviceInfo> all;
  for (const auto& found : kFind()) all.push_back(found.info);
  return all;
}

bool metal_may_exist() {
#ifdef __APPLE__
  return true;
#else
  return std::getenv("LLAMACORE_METAL_LIBRARY") != nullptr;
#endif
}

constexpr auto kDrivers = std::to_array<Driver>({
    {"metal", metal_may_exist, infos<mtl::find_devices>, mtl::open_device},
    {"opencl", [] { return true; }, infos<cl::find_devices>, cl::open_device},
});

}  // namespace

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
