#include "cpu/head_layout.h"

#include "base/bits.h"

namespace llamacore {
namespace {

// Offsets are in bits, since a code may be half a byte. A width is 4, or whole bytes.
void copy_bits(uint8_t* to, size_t to_bit, const uint8_t* from, size_t from_bit, size_t width) {
  if (width != 4) {
    std::memcpy(to + to_bit / 8, from + from_bit / 8, width / 8);
    return;
  }
  const unsigned code = from[from_bit / 8] >> from_bit % 8 & 15U;
  to[to_bit / 8] = static_cast<uint8_t>((to[to_bit / 8] & ~(15U << to_bit % 8)) | code << to_bit % 8);
}

template <size_t Bits>
size_t bit_in_row(size_t code) {
  return Bits == 4 ? code % 16 * 8 + code / 16 * 4 : code * Bits;
}

}  // namespace

PageBlocks::PageBlocks(CacheType cache_type, int numbers, bool transposed)
    : type(cache_type),
      size(round_up(numbers, kCacheBlock)),
      scale_bytes_(type == CacheType::kF16 ? 0 : 2),
      row_bytes_(kCacheBlock * static_cast<size_t>(type) / 8),
      transposed_(transposed) {}

// Calls move(bit in the squares, bit in the blocks, width) for every part of a position.
template <class Move>
void PageBlocks::for_parts(size_t place, const Move& move) const {
  const size_t scale = 8 * scale_bytes_, row = 8 * row_bytes_;
  for (size_t block = 0; block < 8 * position_bytes(); block += scale + row) {
    const size_t square = kPageTokens * block, rows = square + kPageTokens * scale;
    const auto column = [&]<size_t Bits> {
      for (size_t i = 0; i < kCacheBlock; ++i)
        move(rows + i * kCacheBlock * Bits + bit_in_row<Bits>(place), block + scale + bit_in_row<Bits>(i),
             Bits);
    };
    if (scale != 0) move(square + place * 16, block, 16);
    if (!transposed_) {
      move(rows + place * row, block + scale, row);
    } else if (type == CacheType::kF16) {
      column.template operator()<16>();
    } else if (type == CacheType::kQ8_0) {
      column.template operator()<8>();
    } else {
      column.template operator()<4>();
    }
  }
}

void PageBlocks::put(uint8_t* squares, int place, const uint8_t* blocks) const {
  for_parts(place,
            [=](size_t to, size_t from, size_t width) { copy_bits(squares, to, blocks, from, width); });
}

void PageBlocks::get(uint8_t* blocks, int place, const uint8_t* squares) const {
  for_parts(place,
            [=](size_t from, size_t to, size_t width) { copy_bits(blocks, to, squares, from, width); });
}

}  // namespace llamacore
