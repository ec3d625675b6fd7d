#include "cpu/dispatch.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "base/error.h"
#include "base/platform.h"

namespace llamacore {
namespace {

#if defined(__x86_64__)
// __builtin_cpu_supports is not reliable under every toolchain, so this asks the processor.
void add_own_sets(std::vector<const KernelSet*>& sets) {
  const auto has = [](unsigned bits, unsigned needed) { return (bits & needed) == needed; };
  constexpr unsigned kSavesYmm = 0x06;
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
  if (__get_cpuid(1, &a, &b, &c, &d) == 0 || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) == 0 || !has(saved, kSavesYmm) || !has(b, bit_AVX2)) return;
  sets.push_back(&kAvx2Kernels);
#ifndef LLAMACORE_NARROW
  constexpr unsigned kSavesZmm = 0xE6, kSavesTiles = 3U << 17, kAvxVnni = 1U << 4, kAmx = 13U << 22;
  unsigned more = 0, unused = 0;
  if (a >= 1) __get_cpuid_count(7, 1, &more, &unused, &unused, &unused);
  if (has(more, kAvxVnni)) sets.push_back(&kAvxVnniKernels);
  if (!has(saved, kSavesZmm) || !has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ)) return;
  sets.push_back(&kAvx512BwKernels);
  if (!has(c, bit_AVX512VNNI)) return;
  sets.push_back(&kAvx512Kernels);
  if (has(d, kAmx) && has(saved, kSavesTiles) && system_allows(Feature::kAmx)) sets.push_back(&kAmxKernels);
#endif
}
#elif defined(__aarch64__)
void add_own_sets(std::vector<const KernelSet*>& sets) {
  sets.push_back(&kNeonKernels);
  if (!system_allows(Feature::kDotProduct)) return;
  sets.push_back(&kDotProdKernels);
  if (system_allows(Feature::kI8mm)) sets.push_back(&kI8mmKernels);
}
#else
void add_own_sets(std::vector<const KernelSet*>& /*sets*/) {}
#endif

}  // namespace

std::vector<const KernelSet*> usable_kernel_sets() {
  std::vector<const KernelSet*> sets{&kScalarKernels};
  add_own_sets(sets);
  return sets;
}

const KernelSet& kernel_set_named(std::string_view name) {
  for (const KernelSet* set : usable_kernel_sets()) {
    if (set->name == name) return *set;
  }
  fail<std::invalid_argument>("this processor cannot run the instruction set '", name, "'");
}

}  // namespace llamacore
