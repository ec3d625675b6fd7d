#include "cuda/compiler.h"

#include "base/error.h"
#include "cuda/api.h"
#include "gpu/device.h"

namespace llamacore::cuda {
namespace {

#define LLAMACORE_NVRTC_FUNCTIONS(F)                                                               \
  F(Version, int*, int*)                                                                           \
  F(CreateProgram, Handle*, const char*, const char*, int, const char* const*, const char* const*) \
  F(CompileProgram, Handle, int, const char* const*)                                               \
  F(GetProgramLogSize, Handle, size_t*)                                                            \
  F(GetProgramLog, Handle, char*)                                                                  \
  F(GetCUBINSize, Handle, size_t*)                                                                 \
  F(GetCUBIN, Handle, char*)                                                                       \
  F(DestroyProgram, Handle*)

struct Nvrtc {
#define LLAMACORE_POINTER(name, ...) int (*name)(__VA_ARGS__);
  LLAMACORE_NVRTC_FUNCTIONS(LLAMACORE_POINTER)
#undef LLAMACORE_POINTER
};

// A driver runs the code of any NVRTC up to its own major version. The package has already loaded a copy
// that pip installed, which is then found by its name.
Nvrtc open_compiler() {
  const int newest = api().version / 1000;
  for (int major = newest; major >= 12; --major) {
    const Library library(kOnWindows ? text("nvrtc64_", major, "0_0.dll") : text("libnvrtc.so.", major));
    Nvrtc out{};
#define LLAMACORE_FIND(name, ...) &&library.find(out.name, "nvrtc" #name)
    if (library LLAMACORE_NVRTC_FUNCTIONS(LLAMACORE_FIND)) return out;
#undef LLAMACORE_FIND
  }
  fail<DeviceError>("CUDA needs NVIDIA's compiler, NVRTC. Install ",
                    newest == 12 ? "nvidia-cuda-nvrtc-cu12" : "llamacore's extra 'cuda'", " with pip");
}

const Nvrtc& nvrtc() {
  static const Nvrtc functions = open_compiler();
  return functions;
}

}  // namespace

std::string compiler_version() {
  int major = 0, minor = 0;
  nvrtc().Version(&major, &minor);
  return text(major, ".", minor);
}

std::string compile_cubin(const std::string& source, int capability) {
  const Nvrtc& rtc = nvrtc();
  Handle program = nullptr;
  if (rtc.CreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr) != 0)
    fail<DeviceError>("the compiler did not take its source");
  // Hopper's wgmma exists only in the target that is specific to it.
  const std::string target = text("--gpu-architecture=sm_", capability, capability == 90 ? "a" : "");
  const std::array options{target.c_str(), "--device-as-default-execution-space", "--disable-warnings"};
  const bool compiled = rtc.CompileProgram(program, options.size(), options.data()) == 0;
  size_t size = 0;
  (compiled ? rtc.GetCUBINSize : rtc.GetProgramLogSize)(program, &size);
  std::string out(size, '\0');
  (compiled ? rtc.GetCUBIN : rtc.GetProgramLog)(program, out.data());
  rtc.DestroyProgram(&program);
  if (!compiled) fail<DeviceError>("the compiler rejected it: ", first_error(out));
  return out;
}

}  // namespace llamacore::cuda
