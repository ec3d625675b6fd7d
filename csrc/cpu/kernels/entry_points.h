// The functions that the kernels' files export.
//
// CMakeLists.txt compiles those files once for each instruction set, whose name is LLAMACORE_ISA. The name
// picks the primitives in isa/, and a namespace that keeps the copies apart. Sets that differ only in their
// integer instructions share the float kernels of one of them, LLAMACORE_FLOAT_ISA.
#pragma once

#include LLAMACORE_ISA_HEADER

namespace llamacore {

namespace LLAMACORE_FLOAT_ISA {
const MatmulKernel* float_matmul(Type type);
Packer packer(Type type);
void attend(const AttentionTile& tile);
void to_cache_blocks(uint8_t* out, CacheType type, const float* in, int count);
void delta_rule(const DeltaStrip& strip);
void scan(const ScanStrip& strip);
void convolve(float* out, const Taps& taps);
void rms_norm(float* out, const float* in, const float* weight, float epsilon, int count);
void center(float* out, const float* in, int count);
void activate(float* out, const float* in, const float* factor, Activation activation, int count);
void add_scaled(float* out, const float* in, float scale, int count);
void to_halves(uint8_t* out, const float* in, int count);
void from_halves(float* out, const uint8_t* in, int count);
void fit(QuantBlock* out, const Grid& grid, const float* const* rows, const Column* columns, float* drifts);
void fit_with_feedback(QuantBlock* out, const Grid& grid, const FeedbackRun& run, int first);
}  // namespace LLAMACORE_FLOAT_ISA

// Each gives null for a format that is in another's file.
namespace LLAMACORE_ISA {
const MatmulKernel* flat_matmul(Type type, bool amx);
const MatmulKernel* k_matmul(Type type, bool amx);
const MatmulKernel* stepped_matmul(Type type, bool amx);
const MatmulKernel* rounded_matmul(Type type);
}  // namespace LLAMACORE_ISA

namespace {
template <class Matmul>
constexpr MatmulKernel kMatmul{Matmul::input_bytes, Matmul::prepare, Matmul::multiply, Matmul::kPromptPanels};
}  // namespace

}  // namespace llamacore
