// The primitives that are the same for all sets with four lanes.
#pragma once

#include "cpu/kernels/vector.h"

namespace llamacore {
namespace {

// Four words for each four lanes, from places `stride` bytes apart.
LLAMACORE_INLINE U32 load_quads(const uint8_t* from, size_t /*stride*/) { return load<U32>(from); }

// The lowest one or two bytes of each lane.
template <int Bytes>
LLAMACORE_INLINE void store_low(uint8_t* to, U32 x) {
  using Four = uint8_t __attribute__((vector_size(4)));
  const Halves halves = __builtin_convertvector(x, Halves);
  Bytes == 1 ? store(to, __builtin_convertvector(halves, Four)) : store(to, halves);
}

// Within each four lanes, the words of `a` and `b` in turn.
LLAMACORE_INLINE Pair zip(U32 a, U32 b) { return {U32{a[0], b[0], a[1], b[1]}, U32{a[2], b[2], a[3], b[3]}}; }

// The entries of a Codebook that the low and the high 16 bits of each lane name.
template <class Book>
LLAMACORE_INLINE Pair look_up(const Book& book, U32 numbers) {
  const U16 n = as<U16>(numbers);
  return {U32{book.of[n[0]], book.of[n[2]], book.of[n[4]], book.of[n[6]]},
          U32{book.of[n[1]], book.of[n[3]], book.of[n[5]], book.of[n[7]]}};
}

}  // namespace
}  // namespace llamacore
