// Matmul for the formats with blocks of 32 weights.
#include "cpu/kernels/find_matmul.h"

const llamacore::MatmulKernel* llamacore::LLAMACORE_ISA::flat_matmul(Type type, bool amx) {
  return find_matmul<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4>(type, amx);
}
