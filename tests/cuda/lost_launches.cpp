// Loses a launch where the device cannot say so at once, and prints what becomes of the next two.
// Python cannot get this far on a stand-in that runs no kernel.
#include <cstdio>
#include <cstdlib>

#include "base/posix.cpp"
#include "cuda/api.cpp"
#include "cuda/compiler.cpp"
#include "cuda/device.cpp"
#include "cuda/graphs.cpp"
#include "gpu/device.cpp"

using namespace llamacore;

std::string llamacore::source_of(const Program& /*program*/, std::string_view /*macros*/) { return {}; }

int main() {
  cuda::Found found{};
  cuda::CudaDevice device({.handle = &found}, "");
  cuda::Function function{};
  Kernel kernel(&function, 1);
  const auto launch = [&] {
    try {
      device.launch(kernel, 1, 1, {}, {});
      std::puts("queued");
    } catch (const DeviceError& error) {
      std::puts(error.what());
    }
  };

  std::shared_ptr<DeviceMemory> buffer = device.allocate(1);
  launch();
  setenv("FAILS", "GraphLaunch", 1);
  buffer = nullptr;  // which submits the launch, as a scratch buffer does that grows within a pass
  setenv("FAILS", "", 1);
  launch();
  launch();
  device.wait();
}
