// Small helpers for sizes, unaligned values and 16-bit floats.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace llamacore {

static_assert(std::endian::native == std::endian::little);

template <class T>
constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

template <class T>
T read_as(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class T>
void write_as(uint8_t* bytes, T value) {
  std::memcpy(bytes, &value, sizeof value);
}

inline float half_to_float(uint16_t half) {
  const uint32_t exponent = half >> 10 & 31U;
  const uint32_t fraction = half & 1023U;
  const float size =
      exponent == 0 ? static_cast<float>(fraction) * 0x1p-24F
                    : std::bit_cast<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
  return (half & 0x8000U) != 0 ? -size : size;
}

inline float bfloat_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace llamacore
