// The OpenCL devices of this machine.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "opencl/device.h"

namespace llamacore::cl {
namespace {

// For the calls that take a capacity, a list and a count. A failure is an empty list.
template <class Query>
std::vector<Handle> listed(const Query& query) {
  Uint count = 0;
  if (query(0, nullptr, &count) != 0 || count == 0) return {};
  std::vector<Handle> all(count);
  return query(count, all.data(), nullptr) == 0 ? all : std::vector<Handle>();
}

template <class T>
T number_info(Handle device, Uint key) {
  T value{};
  return api().GetDeviceInfo(device, key, sizeof value, &value, nullptr) == 0 ? value : T{};
}

template <class Query>
std::string string_info(const Query& query, Handle object, Uint key) {
  std::array<char, 1024> chars{};
  query(object, key, chars.size() - 1, chars.data(), nullptr);
  return chars.data();
}

// Containers often have NVIDIA's driver without the file that tells the loader of it.
std::vector<Handle> unlisted_platforms() {
  void* (*find)(const char*) = nullptr;
  if (!Library("libnvidia-opencl.so.1").find(find, "clGetExtensionFunctionAddress")) return {};
  const auto list = reinterpret_cast<decltype(Api::GetPlatformIDs)>(find("clIcdGetPlatformIDsKHR"));
  return list != nullptr ? listed(list) : std::vector<Handle>();
}

DeviceInfo describe(Handle platform, Handle device) {
  DeviceInfo info;
  info.handle = device;
  const std::string family = string_info(api().GetPlatformInfo, platform, kPlatformName);
  info.name = string_info(api().GetDeviceInfo, device, kDeviceName);
  info.driver = family + " " + string_info(api().GetDeviceInfo, device, kDriverVersion);
  info.gpu = (number_info<Bits>(device, kDeviceType) & kTypeGpu) != 0;
  info.shares_memory = number_info<Uint>(device, kUnifiedMemory) != 0;
  info.memory = number_info<uint64_t>(device, kMemorySize);
  info.largest_buffer = number_info<uint64_t>(device, kLargestBuffer);
  info.units = std::max(1, number_info<Int>(device, kComputeUnits));
  const int capability = family == "NVIDIA CUDA" ? 10 * number_info<Int>(device, kNvidiaMajor) +
                                                       number_info<Int>(device, kNvidiaMinor)
                                                 : 0;
  info.allow_nvidia(capability);
  return info;
}

std::vector<DeviceInfo> search() {
  std::vector<Handle> platforms = listed(api().GetPlatformIDs);
  for (const Handle platform : unlisted_platforms()) {
    if (std::ranges::count(platforms, platform) == 0) platforms.push_back(platform);
  }
  std::vector<DeviceInfo> all;
  for (const Handle platform : platforms) {
    const auto query = [&](Uint capacity, Handle* list, Uint* count) {
      return api().GetDeviceIDs(platform, kTypeAll, capacity, list, count);
    };
    for (const Handle device : listed(query)) all.push_back(describe(platform, device));
  }
  return all;
}

}  // namespace

const std::vector<DeviceInfo>& find_devices() {
  api();
  static const std::vector<DeviceInfo>& all = *new std::vector(search());
  if (all.empty()) fail<DeviceError>("no OpenCL driver is installed");
  return all;
}

}  // namespace llamacore::cl
