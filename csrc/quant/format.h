// Tensor formats as a GGUF file stores them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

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

// Decodes `values` weights, a whole number of blocks.
void dequantize(const Format& format, float* out, const uint8_t* blocks, size_t values);

}  // namespace llamacore
