// The CUDA devices of this machine.
#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "cuda/compiler.h"
#include "cuda/device.h"

namespace llamacore::cuda {
namespace {

DeviceInfo describe(int index) {
  const Api& cu = api();
  Found& out = *new Found{};  // like the device, it lasts as long as the process
  check(cu.DeviceGet(&out.device, index), "finding a device");
  const auto attribute = [&](int key) {
    int value = 0;
    check(cu.DeviceGetAttribute(&value, key, out.device), "describing a device");
    return value;
  };
  DeviceInfo info;
  info.handle = &out;
  std::array<char, 256> name{};
  check(cu.DeviceGetName(name.data(), name.size() - 1, out.device), "describing a device");
  check(cu.DeviceTotalMem_v2(&info.memory, out.device), "describing a device");
  info.name = name.data();
  info.driver = text("CUDA ", cu.version / 1000, ".", cu.version % 1000 / 10, ", NVRTC ", compiler_version());
  info.gpu = true, info.shares_memory = attribute(kIntegrated) != 0;
  info.largest_buffer = info.memory, info.units = attribute(kMultiprocessors);
  out.capability = 10 * attribute(kMajor) + attribute(kMinor);
  const char* older = std::getenv("LLAMACORE_CUDA_CAPABILITY");
  const long asked = older != nullptr ? std::strtol(older, nullptr, 10) : out.capability;
  info.allow_nvidia(static_cast<int>(std::clamp<long>(asked, 0, out.capability)));
  info.warpgroups = info.ptx == 90 && out.capability == 90;
  return info;
}

std::vector<DeviceInfo> search() {
  int count = 0;
  check(api().DeviceGetCount(&count), "counting the devices");
  std::vector<DeviceInfo> all;
  all.reserve(count);
  for (int i = 0; i < count; ++i) all.push_back(describe(i));
  return all;
}

}  // namespace

const std::vector<DeviceInfo>& find_devices() {
  api();
  static const std::vector<DeviceInfo>& all = *new std::vector(search());
  if (all.empty()) fail<DeviceError>("CUDA finds no device");
  return all;
}

}  // namespace llamacore::cuda
