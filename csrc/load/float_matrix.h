// For weights that are rearranged while loading.
#pragma once

#include <span>

#include "model/operands.h"

namespace llamacore {

// `values` has rows of `cols`.
inline std::vector<float> transposed(std::span<const float> values, size_t cols) {
  std::vector<float> out;
  out.reserve(values.size());
  for (size_t col = 0; col < cols; ++col) {
    for (size_t i = col; i < values.size(); i += cols) out.push_back(values[i]);
  }
  return out;
}

// It holds a copy of the values.
inline Matrix float_matrix(const std::string& name, std::span<const float> values, int rows) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  Matrix out{name, &format_named("F32"), rows, static_cast<int>(values.size() / rows), nullptr, nullptr};
  out.storage = std::make_shared<std::vector<uint8_t>>(bytes, bytes + values.size_bytes());
  out.source = out.storage->data();
  return out;
}

}  // namespace llamacore
