#pragma once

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

// Throws std::invalid_argument for a value that the format cannot hold.
void check_range(const Format& format, const float* values, size_t count);

}  // namespace llamacore
