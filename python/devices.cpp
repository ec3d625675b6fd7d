#include <cmath>

#include "base/error.h"
#include "bindings.h"
#include "cpu/cpu_backend.h"
#include "cpu/dispatch.h"
#include "gpu/probes.h"
#include "metal/discovery.h"
#include "opencl/discovery.h"

namespace llamacore {
namespace {

// Each device's name, driver, whether it is a GPU, and memory.
py::list find_gpus(const std::string& backend) {
  std::vector<DeviceInfo> all;
  {
    const WithoutGil released;
    const auto add = [&](const auto& list) {
      for (const auto& found : list) all.push_back(found.info);
    };
    backend == "metal" ? add(mtl::find_devices()) : add(cl::find_devices());
  }
  py::list out;
  for (const DeviceInfo& info : all) {
    out.append(
        py::make_tuple(decode(info.name, "replace"), decode(info.driver, "replace"), info.gpu, info.memory));
  }
  return out;
}

Gpu open_gpu(const std::string& backend, size_t index, const std::string& cache_folder,
             const std::string& isa, int threads, bool tuned, std::optional<bool> library,
             size_t host_spare) {
  const WithoutGil released;
  const auto sgemm = !library ? GpuOptions::kIfFaster : *library ? GpuOptions::kAlways : GpuOptions::kNever;
  const auto open = backend == "metal" ? mtl::open_device : cl::open_device;
  return {&open(index, std::u8string(cache_folder.begin(), cache_folder.end())),
          {tuned, sgemm, threads, host_spare},
          isa};
}

// How many times as fast as the CPU it multiplies, as the geometric mean for one token and for a prompt.
// Nothing if it cannot. It is kept on disk, so that every run makes the same choice.
std::optional<double> speedup(const Gpu& gpu) {
  const WithoutGil released;
  const std::string key =
      text("speedup, version 1: ", gpu.isa, " ", gpu.options.threads, " ", gpu.options.tuned);
  if (const std::string known = gpu.device->recall(key); !known.empty()) return std::stod(known) / 1000;
  CpuBackend cpu(kernel_set_named(gpu.isa), gpu.options.threads);
  const std::unique_ptr<GpuBackend> backend = gpu.backend();
  if (!backend->obstacle(format_named("Q4_0")).empty()) return {};
  const auto ratio = [&](int size, int tokens) {
    return time_matmul(cpu, size, tokens) / time_matmul(*backend, size, tokens);
  };
  const long thousandths = std::lround(1000 * std::sqrt(ratio(8192, 1) * ratio(4096, 64)));
  gpu.device->remember(key, text(thousandths));
  return static_cast<double>(thousandths) / 1000;
}

}  // namespace

std::unique_ptr<GpuBackend> Gpu::backend() const {
  return std::make_unique<GpuBackend>(*device, options,
                                      std::make_shared<CpuBackend>(kernel_set_named(isa), 1));
}

py::class_<Gpu> bind_devices(py::module_& module) {
  module.def("find_gpus", &find_gpus);
  return py::class_<Gpu>(module, "Gpu")
      .def(py::init(&open_gpu), py::arg("backend"), py::arg("index"), py::kw_only(), py::arg("cache_folder"),
           py::arg("isa"), py::arg("threads"), py::arg("tuned"), py::arg("library"),
           py::arg("host_spare") = SIZE_MAX)
      .def_property_readonly("shares_memory", [](const Gpu& gpu) { return gpu.device->info().shares_memory; })
      .def_property_readonly("used_bytes", [](const Gpu& gpu) { return gpu.device->used_bytes(); })
      .def("speedup", &speedup)
      .def("check_all", [](const Gpu& gpu) {
        const WithoutGil released;
        return gpu.backend()->check_all();
      });
}

}  // namespace llamacore
