#pragma once

#include "cpu/kernels/quant_matmul.h"
#ifdef __AVX512VNNI__
#include "cpu/isa/amx.h"
#endif

namespace llamacore {
namespace {

// The kernel of whichever of these layouts has the type, or null.
template <class L, class... Others>
const MatmulKernel* find_matmul(Type type, [[maybe_unused]] bool amx) {
#ifdef __AVX512VNNI__
  if (type == L::kType && amx) return &kMatmul<AmxMatmul<L>>;
#endif
  if (type == L::kType) return &kMatmul<QuantMatmul<L>>;
  if constexpr (sizeof...(Others) > 0) return find_matmul<Others...>(type, amx);
  return nullptr;
}

}  // namespace
}  // namespace llamacore
