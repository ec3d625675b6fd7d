#include "opencl/api.h"

#include "base/error.h"
#include "gpu/device.h"

namespace llamacore::cl {
namespace {

Api open_library() {
  const Library library = driver_library("LLAMACORE_OPENCL_LIBRARY", "libOpenCL.so.1",
                                         "/System/Library/Frameworks/OpenCL.framework/OpenCL", "OpenCL.dll");
  if (!library) fail<DeviceError>("OpenCL is not installed (", library.error(), ")");
  Api out{};
#define LLAMACORE_FIND(Result, name, ...)  \
  if (!library.find(out.name, "cl" #name)) \
    fail<DeviceError>("the OpenCL library lacks cl" #name ", so it is older than 1.2");
  LLAMACORE_OPENCL_FUNCTIONS(LLAMACORE_FIND)
#undef LLAMACORE_FIND
  return out;
}

}  // namespace

const Api& api() {
  enter_driver();
  static const Api functions = open_library();
  return functions;
}

void check(Int status, const char* call) {
  if (status == kAllocationFailure || status == kOutOfHostMemory || status == kInvalidBufferSize)
    fail<OutOfMemoryError>("the device refused memory (OpenCL error ", status, " in cl", call, ")");
  if (status != 0) fail<DeviceError>("OpenCL error ", status, " in cl", call);
}

}  // namespace llamacore::cl
