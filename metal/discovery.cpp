// The Metal devices of this machine.
#include "base/error.h"
#include "metal/api.h"
#include "metal/device.h"

namespace llamacore::mtl {
namespace {

// Metal does not tell. This lies among Apple's GPUs, and only steers how finely work is split.
constexpr int kUnits = 16;

DeviceInfo describe(Id device) {
  // Sending a selector that a system does not know would end the process. On 10.15, which knows this one,
  // the compiler rejects the kernels.
  if (responds_to(device, runtime().selector("supportsFamily:")) == 0)
    fail<DeviceError>("the Metal back end needs macOS 11 or later");
  DeviceInfo info;
  info.handle = retain(device);
  info.name = text_of(device_name(device));
  info.driver = "macOS " + text_of(system_version(process_info(runtime().find_class("NSProcessInfo"))));
  info.gpu = true, info.shares_memory = has_unified_memory(device) != 0;
  info.memory = working_set(device), info.largest_buffer = largest_buffer(device), info.units = kUnits;
  info.simd_matrices = supports_family(device, kFamilyApple7) != 0;
  info.simd_sums = info.simd_matrices || supports_family(device, kFamilyMac2) != 0;
  return info;
}

// MTLCreateSystemDefaultDevice would need Core Graphics, and switch a laptop's display to its other GPU.
std::vector<DeviceInfo> search() {
  const Owned devices(runtime().copy_all_devices());
  std::vector<DeviceInfo> all;
  all.reserve(item_count(devices));
  for (Uint i = 0; i < item_count(devices); ++i) all.push_back(describe(item_at(devices, i)));
  return all;
}

}  // namespace

const std::vector<DeviceInfo>& find_devices() {
  const AutoreleasePool pool;
  static const std::vector<DeviceInfo>& all = *new std::vector(search());
  if (all.empty()) fail<DeviceError>("Metal finds no GPU");
  return all;
}

}  // namespace llamacore::mtl
