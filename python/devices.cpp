#include "bindings.h"

namespace llamacore {
namespace {

// Each device's name, driver, whether it is a GPU, and memory.
py::list find_gpus(const std::string& driver) {
  std::vector<DeviceInfo> all;
  {
    const WithoutGil released;
    all = driver_named(driver).devices();
  }
  py::list out;
  for (const DeviceInfo& info : all) {
    out.append(
        py::make_tuple(decode(info.name, "replace"), decode(info.driver, "replace"), info.gpu, info.memory));
  }
  return out;
}

Gpu open_gpu(const std::string& driver, size_t index, const std::string& cache_folder, const std::string& isa,
             int threads, bool tuned, std::optional<bool> library, size_t host_spare, size_t budget) {
  const WithoutGil released;
  const auto sgemm = !library ? GpuOptions::kIfFaster : *library ? GpuOptions::kAlways : GpuOptions::kNever;
  return {&driver_named(driver).open(index, std::u8string(cache_folder.begin(), cache_folder.end())),
          {tuned, sgemm, threads, host_spare, budget},
          isa};
}

}  // namespace

py::class_<Gpu> bind_devices(py::module_& module) {
  py::class_<Driver>(module, "Driver")
      .def_readonly("libraries", &Driver::libraries)
      .def_readonly("nodes", &Driver::nodes)
      .def_property_readonly("may_exist", [](const Driver& driver) { return driver.may_exist(); });
  module.def("drivers", [] {
    py::dict out;
    for (const Driver& driver : drivers()) out[py::cast(driver.name)] = driver;
    return out;
  });
  module.def("find_gpus", &find_gpus);
  return py::class_<Gpu>(module, "Gpu")
      .def(py::init(&open_gpu), py::arg("driver"), py::arg("index"), py::kw_only(), py::arg("cache_folder"),
           py::arg("isa"), py::arg("threads"), py::arg("tuned"), py::arg("library"),
           py::arg("host_spare") = SIZE_MAX, py::arg("budget") = SIZE_MAX)
      .def_property_readonly("shares_memory", [](const Gpu& gpu) { return gpu.device->info().shares_memory; })
      .def_property_readonly("used_bytes", [](const Gpu& gpu) { return gpu.device->used_bytes(); })
      .def_property_readonly("kernel_count", [](const Gpu& gpu) { return gpu.device->kernel_count(); })
      .def("speedup",
           [](const Gpu& gpu) {
             const WithoutGil released;
             return gpu.speedup();
           })
      .def("check_all", [](const Gpu& gpu) {
        const WithoutGil released;
        return gpu.backend()->check_all();
      });
}

}  // namespace llamacore
