// The primitives that are the same for all sets with four lanes.
#pragma once

#include "cpu/kernels/vector.h"

namespace llamacore {
namespace {

// The entries of a Codebook that the low and the high 16 bits of each lane name.
template <class Book>
LLAMACORE_INLINE Pair look_up(const Book& book, U32 numbers) {
  const U16 n = as<U16>(numbers);
  return {U32{book.of[n[0]], book.of[n[2]], book.of[n[4]], book.of[n[6]]},
          U32{book.of[n[1]], book.of[n[3]], book.of[n[5]], book.of[n[7]]}};
}

}  // namespace
}  // namespace llamacore
