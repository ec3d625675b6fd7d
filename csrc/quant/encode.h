#pragma once

#include <bit>

#include "quant/block.h"
#include "quant/format.h"

namespace llamacore {

// How a quantized format is written: what to search, and the inverse of its `decode`.
struct Encoder {
  Grid grid;
  void (*encode)(uint8_t* zeroed, const QuantBlock& block);
};

// Null for a float format, or one that can only be read.
const Encoder* find_encoder(Type type);

// The nearest, with ties to even.
inline uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// Throws std::invalid_argument for a value that the format cannot hold.
void check_range(const Format& format, const float* values, size_t count);

}  // namespace llamacore
