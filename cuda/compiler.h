// NVRTC, which compiles the kernels at run time.
#pragma once

#include <string>

namespace llamacore::cuda {

// Throws DeviceError, with what to install, if there is no NVRTC that suits the driver.
std::string compiler_version();

// Machine code for a compute capability, such as 90. Throws DeviceError with the compiler's first error.
std::string compile_cubin(const std::string& source, int capability);

}  // namespace llamacore::cuda
