// Gathers one instruction set's kernels for dispatch.cpp.
#include "cpu/kernels/entry_points.h"

namespace llamacore {
namespace {

template <bool Amx>
const MatmulKernel* matmul(Type type, bool rounded) {
  if (const MatmulKernel* kernel = rounded ? LLAMACORE_ISA::rounded_matmul(type) : nullptr) return kernel;
  if (const MatmulKernel* kernel = LLAMACORE_ISA::flat_matmul(type, Amx)) return kernel;
  if (const MatmulKernel* kernel = LLAMACORE_ISA::k_matmul(type, Amx)) return kernel;
  if (const MatmulKernel* kernel = LLAMACORE_ISA::stepped_matmul(type, Amx)) return kernel;
  return LLAMACORE_FLOAT_ISA::float_matmul(type);
}

template <bool Amx>
constexpr KernelSet kernel_set(const char* name) noexcept {
  using namespace LLAMACORE_FLOAT_ISA;
  return {name,     matmul<Amx>, packer,   attend,     to_cache_blocks, delta_rule,  scan, convolve,
          rms_norm, center,      activate, add_scaled, to_halves,       from_halves, fit,  fit_with_feedback};
}

}  // namespace

constinit const KernelSet LLAMACORE_KERNEL_SET = kernel_set<false>(LLAMACORE_ISA_NAME);
#ifdef __AVX512VNNI__
constinit const KernelSet kAmxKernels = kernel_set<true>("amx");
#endif

}  // namespace llamacore
