// Matmul for the formats that are decoded in steps: the I-quants, ternary and the smallest.
#include "cpu/kernels/codebook_layouts.h"
#include "cpu/kernels/find_matmul.h"

const llamacore::MatmulKernel* llamacore::LLAMACORE_ISA::stepped_matmul(Type type, bool amx) {
  return find_matmul<IQ4_XS, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0, Q1_0, Q2_0>(
      type, amx);
}
