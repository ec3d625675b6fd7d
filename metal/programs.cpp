// Compiling a Metal device's kernels, each as a library of its own. The system keeps them on disk.
#include "base/error.h"
#include "metal/api.h"
#include "metal/device.h"

namespace llamacore::mtl {
namespace {

constexpr Uint kLeastSimdWidth = 8;

[[noreturn]] void rejected(Id error) {
  fail<DeviceError>("the compiler rejected it: ", first_error(text_of(description(error))));
}

}  // namespace

void* MetalDevice::compile(const Program& program) {
  const AutoreleasePool pool;
  const Owned options(new_object(runtime().find_class("MTLCompileOptions")));
  set_language(options, kLanguage);
  set_fast_math(options, 0);  // the kernels rely on infinities, NaN and the order of sums

  const std::string source = text("#include <metal_stdlib>\n#define SIMD ", program.tuned, "\n",
                                  source_of(program, "metal_macros.cl"));
  Id error = nullptr;
  const Owned library(new_library(device_, string_from(source), options, &error));
  if (library == nullptr) rejected(error);
  const Owned function(new_function(library, string_from(program.name)));
  if (function == nullptr) fail<DeviceError>("the compiler left it out");
  Owned pipeline(new_pipeline(device_, function, &error));
  if (pipeline == nullptr) rejected(error);

  // A launch past one of these limits would end the process.
  const auto threads = static_cast<Uint>(program.threads);
  if (most_threads(pipeline) < threads)
    fail<DeviceError>("it needs groups of ", threads, " threads, and may have ", most_threads(pipeline));
  if (used_group_memory(pipeline) > group_memory(device_))
    fail<DeviceError>("it needs more than a group's ", group_memory(device_), " bytes of memory");
  if (const Uint width = simd_width(pipeline);
      program.tuned && (width < kLeastSimdWidth || threads % width != 0))
    fail<DeviceError>("it cannot use SIMD groups of ", width, " threads");
  return pipeline.give_up();
}

}  // namespace llamacore::mtl
