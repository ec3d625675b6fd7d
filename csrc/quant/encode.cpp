#include "quant/encode.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/bits.h"
#include "base/error.h"
#include "quant/levels.h"

namespace llamacore {
namespace {

// Writes bits `shift` and up of each value plus `bias` as `Bits`-wide fields. They fill the low bits of
// `Span` bytes, then their next bits, and so on, before they go on to the next `Span` bytes.
template <int Bits, int Span>
void put(uint8_t* bytes, const int* values, int count, int bias = 0, int shift = 0) {
  for (int done = 0; done < count; bytes += Span) {
    for (int bit = 0; bit < 8; bit += Bits, done += Span) {
      for (int i = 0; i < Span; ++i)
        bytes[i] |= ((values[done + i] + bias) >> shift & ((1 << Bits) - 1)) << bit;
    }
  }
}

template <int Bits, bool HasMin>
void encode_flat(uint8_t* out, const QuantBlock& b) {
  constexpr int kBias = HasMin ? 0 : 1 << (Bits - 1);
  write_as(out, b.d);
  if (HasMin) write_as(out + 2, b.min);
  uint8_t* fifth = out + (HasMin ? 4 : 2);
  if (Bits == 5) put<1, 1>(fifth, b.codes, 32, kBias, 4);
  put<4, 16>(fifth + (Bits == 5 ? 4 : 0), b.codes, 32, kBias);
}

void encode_q8_0(uint8_t* out, const QuantBlock& b) {
  write_as(out, b.d);
  put<8, 32>(out + 2, b.codes, 32);
}

void encode_q2_k(uint8_t* out, const QuantBlock& b) {
  for (int s = 0; s < 16; ++s) out[s] = b.scales[s] | b.sub_mins[s] << 4;
  put<2, 32>(out + 16, b.codes, 256);
  write_as(out + 80, b.d);
  write_as(out + 82, b.min);
}

void encode_q3_k(uint8_t* out, const QuantBlock& b) {
  put<1, 32>(out, b.codes, 256, 4, 2);
  put<2, 32>(out + 32, b.codes, 256, 4);
  put<4, 8>(out + 96, b.scales, 16, 32);
  put<2, 4>(out + 104, b.scales, 16, 32, 4);
  write_as(out + 108, b.d);
}

template <int Bits>
void encode_q45_k(uint8_t* out, const QuantBlock& b) {
  write_as(out, b.d);
  write_as(out + 2, b.min);
  for (int s = 0; s < 4; ++s) {
    out[4 + s] = b.scales[s] | b.scales[s + 4] >> 4 << 6;
    out[8 + s] = b.sub_mins[s] | b.sub_mins[s + 4] >> 4 << 6;
    out[12 + s] = (b.scales[s + 4] & 15) | (b.sub_mins[s + 4] & 15) << 4;
  }
  if (Bits == 5) put<1, 32>(out + 16, b.codes, 256, 0, 4);
  put<4, 32>(out + (Bits == 5 ? 48 : 16), b.codes, 256);
}

void encode_q6_k(uint8_t* out, const QuantBlock& b) {
  put<4, 64>(out, b.codes, 256, 32);
  put<2, 32>(out + 128, b.codes, 256, 32, 4);
  put<8, 16>(out + 192, b.scales, 16);
  write_as(out + 208, b.d);
}

// Writes the places of `count` codes in kIq4Levels.
void put_iq4(uint8_t* out, const int* codes, int count) {
  static constexpr auto kPlaces = [] {
    std::array<uint8_t, 256> places{};
    for (uint8_t i = 0; i < 16; ++i) places[kIq4Levels.of[i] + 128] = i;
    return places;
  }();
  for (; count > 0; count -= 32, codes += 32, out += 16) {
    for (int i = 0; i < 16; ++i) out[i] = kPlaces[codes[i] + 128] | kPlaces[codes[i + 16] + 128] << 4;
  }
}

void encode_iq4_nl(uint8_t* out, const QuantBlock& b) {
  write_as(out, b.d);
  put_iq4(out + 2, b.codes, 32);
}

void encode_iq4_xs(uint8_t* out, const QuantBlock& b) {
  write_as(out, b.d);
  put<2, 1>(out + 2, b.scales, 8, 32, 4);
  put<4, 1>(out + 4, b.scales, 8, 32);
  put_iq4(out + 8, b.codes, 256);
}

constexpr auto kEncoders = std::to_array<std::pair<Type, Encoder>>({
    {Type::kQ4_0, {{32, 32, -8, 7}, encode_flat<4, false>}},
    {Type::kQ4_1, {{32, 32, 0, 15}, encode_flat<4, true>}},
    {Type::kQ5_0, {{32, 32, -16, 15}, encode_flat<5, false>}},
    {Type::kQ5_1, {{32, 32, 0, 31}, encode_flat<5, true>}},
    {Type::kQ8_0, {{32, 32, -127, 127}, encode_q8_0}},  // engines may negate a code, so -128 is left out
    {Type::kQ2_K, {{256, 16, 0, 3, 0, 15}, encode_q2_k}},
    {Type::kQ3_K, {{256, 16, -4, 3, -32, 31}, encode_q3_k}},
    {Type::kQ4_K, {{256, 32, 0, 15, 0, 63}, encode_q45_k<4>}},
    {Type::kQ5_K, {{256, 32, 0, 31, 0, 63}, encode_q45_k<5>}},
    {Type::kQ6_K, {{256, 16, -32, 31, -128, 127}, encode_q6_k}},
    {Type::kIQ4_NL, {{32, 32, -127, 113, 0, 0, true}, encode_iq4_nl}},
    {Type::kIQ4_XS, {{256, 32, -127, 113, -32, 31, true}, encode_iq4_xs}},
});

}  // namespace

void check_range(const Format& format, const float* values, size_t count) {
  int32_t largest = 0;  // as bits, so that a NaN is the largest
  for (size_t i = 0; i < count; ++i)
    largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  if (largest >= 0x7F800000) fail<std::invalid_argument>("the values hold a NaN or an infinity");
  const float limit = format.type() == Type::kF32    ? 0x1.FFFFFEp127F
                      : format.type() == Type::kBF16 ? 0x1.FEp127F
                                                     : 65504;
  if (std::bit_cast<float>(largest) > limit) {
    fail<std::invalid_argument>("a value of size ", std::bit_cast<float>(largest), " is too large for ",
                                format.name);
  }
}

const Encoder* find_encoder(Type type) {
  for (const auto& [known, encoder] : kEncoders) {
    if (known == type) return &encoder;
  }
  return nullptr;
}

}  // namespace llamacore
