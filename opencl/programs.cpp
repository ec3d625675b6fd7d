// Compiling an OpenCL device's kernels, each apart, and keeping them on disk.
#include "base/error.h"
#include "opencl/device.h"

namespace llamacore::cl {
namespace {

constexpr int kRegisters = 1 << 16;  // of one of NVIDIA's multiprocessors

std::string options_for(const Program& program) {
  const int threads = program.least_groups * program.threads;
  return text("-cl-std=CL1.2 -w",
              program.least_groups > 1 ? text(" -cl-nv-maxrregcount=", kRegisters / threads) : "");
}

}  // namespace

// Null if it does not build.
Handle OpenClDevice::built(Handle program, const Program& wanted, std::string* log) const {
  if (program == nullptr) return nullptr;
  const Int status = api().BuildProgram(program, 1, &device_, options_for(wanted).c_str(), nullptr, nullptr);
  if (status == 0) return program;
  size_t size = 0;
  api().GetProgramBuildInfo(program, device_, kBuildLog, 0, nullptr, &size);
  log->assign(size, '\0');
  api().GetProgramBuildInfo(program, device_, kBuildLog, size, log->data(), nullptr);
  *log = text("the compiler rejected it (OpenCL error ", status, "): ", first_error(*log));
  api().ReleaseProgram(program);
  return nullptr;
}

void* OpenClDevice::compile(const Program& wanted) {
  const Api& cl = api();
  const std::string source =
      text("#define PTX ", wanted.tuned ? info().ptx : 0, "\n", source_of(wanted, "opencl_macros.cl"));
  std::string error = "the driver did not take its source";
  Handle program = nullptr;
  Int status = 0;

  std::string binary = recall(source);
  const char* start = binary.data();
  size_t size = binary.size();
  if (size != 0)
    program = built(cl.CreateProgramWithBinary(context_, 1, &device_, &size, &start, nullptr, &status),
                    wanted, &error);
  if (program == nullptr) {
    start = source.c_str();
    program = built(cl.CreateProgramWithSource(context_, 1, &start, nullptr, &status), wanted, &error);
    if (program == nullptr) fail<DeviceError>(error);
    // PoCL has a cache of its own, and would compile once more for a binary.
    if (!info().driver.starts_with("Portable Computing Language") &&
        cl.GetProgramInfo(program, kBinarySizes, sizeof size, &size, nullptr) == 0 && size != 0) {
      binary.resize(size);
      char* destination = binary.data();
      if (cl.GetProgramInfo(program, kBinaries, sizeof(char*), static_cast<void*>(&destination), nullptr) ==
          0)
        remember(source, binary);
    }
  }
  const Handle kernel = cl.CreateKernel(program, wanted.name.c_str(), &status);
  cl.ReleaseProgram(program);
  check(status, "CreateKernel");
  return kernel;
}

}  // namespace llamacore::cl
