// The vector types that the kernels are written in. An instruction set's header in isa/ defines a few
// constants, includes this, and adds its primitives.
//
// All of it has internal linkage and uses nothing inline from the standard library (see kernel_set.h).
#pragma once

#include "cpu/kernel_set.h"
#include "quant/levels.h"

#define LLAMACORE_INLINE inline __attribute__((always_inline))
#define LLAMACORE_ROLLED _Pragma("GCC unroll 1")
#define LLAMACORE_UNROLL _Pragma("GCC unroll 64")

namespace llamacore {
namespace {

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));  // also 4 bytes or 2 int16 in each lane
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(4 * kLanes)));
using U8 = uint8_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Pair {
  U32 low, high;
};

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr bool kInt32Sums = kDots != Dots::kPairs, kSignedDots = kDots >= Dots::kSignedQuads;

// Whether there are 32 registers of four lanes, so that tiles take more tokens than on AVX2.
#if defined(__aarch64__)
constexpr bool kManyRegisters = true;
#else
constexpr bool kManyRegisters = false;
#endif

template <class T>
LLAMACORE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
LLAMACORE_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From>
LLAMACORE_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

// These give `b` if either is NaN.
template <class T>
LLAMACORE_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
LLAMACORE_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

LLAMACORE_INLINE F32 splat(float x) { return x - F32{}; }
LLAMACORE_INLINE U32 splat(uint32_t x) { return x - U32{}; }
LLAMACORE_INLINE F32 to_floats(U32 x) { return __builtin_convertvector(as<I32>(x), F32); }

LLAMACORE_INLINE float sum_lanes(F32 x) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

// The same in another order, which takes fewer instructions.
LLAMACORE_INLINE float fold_lanes(F32 x) {
  using Four = float __attribute__((vector_size(16)));
  struct Fours {
    Four of[kLanes / 4];
  };
  const auto fours = as<Fours>(x);
  Four sum = fours.of[0];
  for (int i = 1; i < kLanes / 4; ++i) sum += fours.of[i];
  sum += Four{sum[2], sum[3], sum[2], sum[3]};
  return sum[0] + sum[1];
}

// Bytes 0 and 2, and bytes 1 and 3, of each lane as signed int16.
LLAMACORE_INLINE U32 even_bytes(U32 x) { return as<U32>(as<I16>(as<U16>(x) << 8) >> 8); }
LLAMACORE_INLINE U32 odd_bytes(U32 x) { return as<U32>(as<I16>(x) >> 8); }

enum class Cache : uint8_t { kSecond = 2, kFirst = 3 };  // levels, as __builtin_prefetch numbers them

// The address may lie past the end of anything.
template <Cache Into = Cache::kFirst>
LLAMACORE_INLINE void prefetch_at(const void* start, size_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(start) + offset), 0,
                     static_cast<int>(Into));
}

// Asks for a range of memory in even shares. It begins `ahead` bytes from `start`.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* start, size_t bytes, size_t shares, size_t ahead = 0)
      : start_(start), ahead_(ahead), share_(bytes / shares + 1) {}

  template <Cache Into = Cache::kFirst>
  LLAMACORE_INLINE void advance() {
    for (goal_ += share_; at_ < goal_; at_ += 64) prefetch_at<Into>(start_, ahead_ + at_);
  }

 private:
  const void* start_ = nullptr;
  size_t ahead_ = 0, share_ = 0, goal_ = 0, at_ = 0;
};

// Calls body(Count<n>()) for a run-time n from 1 to Most.
template <int N>
struct Count {
  static constexpr int kValue = N;
};
template <int Most, class Body>
LLAMACORE_INLINE void with_count(int n, const Body& body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_count<Most - 1>(n, body);
  }
  body(Count<Most>());
}

}  // namespace
}  // namespace llamacore
