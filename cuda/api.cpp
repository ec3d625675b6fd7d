#include "cuda/api.h"

#include "base/error.h"
#include "gpu/device.h"

namespace llamacore::cuda {
namespace {

std::string describe_status(const Api& cu, int status) {
  const char* words = nullptr;
  cu.GetErrorString(status, &words);
  return text("CUDA error ", status, ", ", words != nullptr ? words : "which is unknown");
}

Api open_library() {
  const Library library = driver_library("LLAMACORE_CUDA_LIBRARY", "libcuda.so.1", "", "nvcuda.dll");
  if (!library) fail<DeviceError>("NVIDIA's driver is not installed (", library.error(), ")");
  Api out{};
#define LLAMACORE_FIND(name, ...)          \
  if (!library.find(out.name, "cu" #name)) \
    fail<DeviceError>("NVIDIA's driver lacks cu" #name ". Update it to version 525 or later");
  LLAMACORE_CUDA_FUNCTIONS(LLAMACORE_FIND)
#undef LLAMACORE_FIND
  library.find(out.GraphAddDependencies_v2, "cuGraphAddDependencies_v2");
  out.DriverGetVersion(&out.version);
  if (const int status = out.Init(0); status != 0)
    fail<DeviceError>("NVIDIA's driver did not start (", describe_status(out, status), ")");
  return out;
}

}  // namespace

const Api& api() {
  enter_driver();
  static const Api functions = open_library();
  return functions;
}

void check(int status, const char* doing) {
  if (status == kOutOfMemory) fail<OutOfMemoryError>("the device ran out of memory in ", doing);
  if (status != 0) fail<DeviceError>(describe_status(api(), status), ", in ", doing);
}

}  // namespace llamacore::cuda
