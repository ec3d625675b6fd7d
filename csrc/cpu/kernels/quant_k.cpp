// Matmul for the K-quants.
#include "cpu/kernels/find_matmul.h"

const llamacore::MatmulKernel* llamacore::LLAMACORE_ISA::k_matmul(Type type, bool amx) {
  return find_matmul<Q2_K, Q3_K, Q4_K, Q5_K, Q6_K>(type, amx);
}
