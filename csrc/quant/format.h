// Tensor formats as a GGUF file stores them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include "quant/type.h"

namespace llamacore {

struct Format {
  uint32_t id;
  std::string_view name;
  int block_values;
  int block_bytes;
  // The plain reference for one block. Null for a format that is only known by name and size.
  void (*decode)(float* out, const uint8_t* block) = nullptr;

  bool runs() const { return decode != nullptr; }
  Type type() const { return static_cast<Type>(id); }
  size_t bytes(size_t values) const { return values / block_values * block_bytes; }
};

// Null if unknown.
const Format* find_format(uint32_t id);

// A format that runs. Throws std::invalid_argument, listing them.
const Format& format_named(std::string_view name);

// The scale and the minimum of sub-block s in Q4_K and Q5_K. Twelve bytes hold eight of each: the first four
// in the low bits of bytes 0-3 and 4-7, and the others in the nibbles of bytes 8-11 with the spare top bits.
inline std::pair<int, int> six_bit_scales(const uint8_t* six, int s) {
  if (s < 4) return {six[s] & 63, six[s + 4] & 63};
  return {(six[s + 4] & 15) | six[s - 4] >> 6 << 4, six[s + 4] >> 4 | six[s] >> 6 << 4};
}

// The rank that a codebook's entry gives to column i of a block.
template <class Book>
int rank_of(const Book& book, uint32_t entry, int i) {
  const int digit = static_cast<int>(book.of[entry] >> i % 4 * 8 & 15);
  return Book::kWidth == 4 ? digit / 2 : i % 8 < 4 ? digit / 4 : digit % 4;
}

// Decodes `values` weights, a whole number of blocks.
void dequantize(const Format& format, float* out, const uint8_t* blocks, size_t values);

}  // namespace llamacore
