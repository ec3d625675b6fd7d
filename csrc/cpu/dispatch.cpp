#include "cpu/dispatch.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "base/error.h"

namespace llamacore {
namespace {

#ifdef __x86_64__
// __builtin_cpu_supports is not reliable under every toolchain, so this asks the processor.
bool has_avx2() {
  constexpr unsigned kNeeded = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
  constexpr unsigned kSavesYmm = 6;
  unsigned a = 0, b = 0, c = 0, d = 0;
  if (__get_cpuid(1, &a, &b, &c, &d) == 0 || (c & kNeeded) != kNeeded) return false;
  asm("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  if ((a & kSavesYmm) != kSavesYmm) return false;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (b & bit_AVX2) != 0;
}
#endif

}  // namespace

std::vector<const KernelSet*> usable_kernel_sets() {
  std::vector<const KernelSet*> sets{&kScalarKernels};
#ifdef __x86_64__
  if (has_avx2()) sets.push_back(&kAvx2Kernels);
#endif
  return sets;
}

const KernelSet& kernel_set_named(std::string_view name) {
  for (const KernelSet* set : usable_kernel_sets()) {
    if (set->name == name) return *set;
  }
  fail<std::invalid_argument>("this processor cannot run the instruction set '", name, "'");
}

}  // namespace llamacore
