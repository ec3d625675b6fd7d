// A loaded image encoder.
#pragma once

#include "engine/network.h"
#include "vision/vision_spec.h"

namespace llamacore {

// Not thread-safe: the caller lets one image be encoded at a time.
class VisionEncoder {
 public:
  // `gpu` may be null. `progress` gets the bytes of weights loaded so far, and may throw.
  VisionEncoder(const Gguf& file, std::unique_ptr<Host> host, std::unique_ptr<Accelerator> gpu,
                const std::function<void(size_t)>& progress);

  const VisionSpec& spec() const { return *spec_; }
  bool on_gpu() const { return gpu_ != nullptr; }

  // Fills `out` with [plane][row][result_width]. `poll` is called before each block, and may throw.
  void encode(float* out, const Patches& patches, const std::function<void()>& poll);

 private:
  void check(const Patches& patches) const;

  std::unique_ptr<VisionSpec> spec_;
  std::unique_ptr<Host> host_;
  std::unique_ptr<Accelerator> gpu_;  // null unless a block runs there
  Placement placement_;
  Memory packed_;
};

}  // namespace llamacore
