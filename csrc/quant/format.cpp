#include "quant/format.h"

#include <array>
#include <cstdlib>
#include <string>

#include "base/bits.h"
#include "base/error.h"
#include "quant/codebooks.h"
#include "quant/levels.h"

namespace llamacore {
namespace {

float half_at(const uint8_t* bytes) { return half_to_float(read_as<uint16_t>(bytes)); }

// Value i of a run of `Bits`-wide fields, which fill the low bits of `Span` bytes, then their next bits, and
// so on, before they go on to the next `Span` bytes.
template <int Bits, int Span>
int field(const uint8_t* bytes, int i) {
  constexpr int kPerByte = 8 / Bits;
  return bytes[i / (Span * kPerByte) * Span + i % Span] >> (i / Span % kPerByte * Bits) & ((1 << Bits) - 1);
}

void decode_f32(float* out, const uint8_t* block) { *out = read_as<float>(block); }
void decode_f16(float* out, const uint8_t* block) { *out = half_at(block); }
void decode_bf16(float* out, const uint8_t* block) { *out = bfloat_to_float(read_as<uint16_t>(block)); }

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, maybe a minimum, maybe 32 fifth bits, and 32 nibbles.
template <int Bits, bool HasMin>
void decode_flat(float* out, const uint8_t* block) {
  const float d = half_at(block);
  const uint8_t* fifth = block + (HasMin ? 4 : 2);
  const uint8_t* nibbles = fifth + (Bits == 5 ? 4 : 0);
  for (int i = 0; i < 32; ++i) {
    const int code = field<4, 16>(nibbles, i) | (Bits == 5 ? field<1, 1>(fifth, i) << 4 : 0);
    out[i] = HasMin ? d * static_cast<float>(code) + half_at(block + 2)
                    : d * static_cast<float>(code - (1 << (Bits - 1)));
  }
}

void decode_q8_0(float* out, const uint8_t* block) {
  const float d = half_at(block);
  for (int i = 0; i < 32; ++i) out[i] = d * static_cast<float>(static_cast<int8_t>(block[2 + i]));
}

void decode_q2_k(float* out, const uint8_t* block) {
  const float d = half_at(block + 80), dmin = half_at(block + 82);
  for (int i = 0; i < 256; ++i) {
    const int scale = block[i / 16] & 15, min = block[i / 16] >> 4;
    out[i] = d * static_cast<float>(scale) * static_cast<float>(field<2, 32>(block + 16, i)) -
             dmin * static_cast<float>(min);
  }
}

void decode_q3_k(float* out, const uint8_t* block) {
  const float d = half_at(block + 108);
  for (int i = 0; i < 256; ++i) {
    const int scale = field<4, 8>(block + 96, i / 16) | field<2, 4>(block + 104, i / 16) << 4;
    const int code = field<2, 32>(block + 32, i) | field<1, 32>(block, i) << 2;
    out[i] = d * static_cast<float>(scale - 32) * static_cast<float>(code - 4);
  }
}

// Q4_K and Q5_K.
template <int Bits>
void decode_q45_k(float* out, const uint8_t* block) {
  const float d = half_at(block), dmin = half_at(block + 2);
  const uint8_t* nibbles = block + (Bits == 5 ? 48 : 16);
  for (int i = 0; i < 256; ++i) {
    const auto [scale, min] = six_bit_scales(block + 4, i / 32);
    const int code = field<4, 32>(nibbles, i) | (Bits == 5 ? field<1, 32>(block + 16, i) << 4 : 0);
    out[i] = d * static_cast<float>(scale) * static_cast<float>(code) - dmin * static_cast<float>(min);
  }
}

void decode_q6_k(float* out, const uint8_t* block) {
  const float d = half_at(block + 208);
  for (int i = 0; i < 256; ++i) {
    const int code = field<4, 64>(block, i) | field<2, 32>(block + 128, i) << 4;
    out[i] = d * static_cast<float>(static_cast<int8_t>(block[192 + i / 16])) * static_cast<float>(code - 32);
  }
}

void decode_iq4_nl(float* out, const uint8_t* block) {
  const float d = half_at(block);
  for (int i = 0; i < 32; ++i) out[i] = d * static_cast<float>(kIq4Levels.of[field<4, 16>(block + 2, i)]);
}

void decode_iq4_xs(float* out, const uint8_t* block) {
  const float d = half_at(block);
  for (int i = 0; i < 256; ++i) {
    const int scale = field<4, 1>(block + 4, i / 32) | field<2, 1>(block + 2, i / 32) << 4;
    out[i] =
        d * static_cast<float>(scale - 32) * static_cast<float>(kIq4Levels.of[field<4, 16>(block + 8, i)]);
  }
}

// level * 2^(exponent - 128). A subnormal result is put together from bits, since arithmetic would flush it.
float scale_fp4(int level, uint32_t exponent) {
  if (exponent >= 2) return static_cast<float>(level) * std::bit_cast<float>((exponent - 1) << 23);
  const uint32_t size = static_cast<uint32_t>(std::abs(level)) << exponent;
  const float value = size < 4 ? std::bit_cast<float>(size << 21) : static_cast<float>(size) / 4 * 0x1p-126F;
  return level < 0 ? -value : value;
}

void decode_mxfp4(float* out, const uint8_t* block) {
  for (int i = 0; i < 32; ++i) out[i] = scale_fp4(kFp4Levels.of[field<4, 16>(block + 1, i)], block[0]);
}

// The sign bit of column i, where 8 columns have 7 bits and an even number of them is negative.
int even_sign(uint32_t seven, int i) {
  seven &= 127;
  return i % 8 < 7 ? static_cast<int>(seven >> i % 8 & 1) : std::popcount(seven) % 2;
}

// A weight of IQ1, IQ2 or IQ3, whose sub-scales are odd numbers.
float odd_scaled(float d, uint32_t scale, int level, int negative = 0) {
  return d * static_cast<float>(2 * scale + 1) * static_cast<float>(negative != 0 ? -level : level);
}

// In eighths: -1, 0 or 1, moved up or down by one.
int iq1_level(uint32_t entry, int i, uint32_t down) {
  return 8 * rank_of(kIq1Book, entry, i) - (down != 0 ? 9 : 7);
}

// Each 32 columns have 16 bits: the top 3 of four entries, 3 of scale, and the direction of the move.
void decode_iq1_s(float* out, const uint8_t* block) {
  const float d = half_at(block) / 8;
  for (int i = 0; i < 256; ++i) {
    const uint32_t high = read_as<uint16_t>(block + 34 + i / 32 * 2);
    const uint32_t entry = block[2 + i / 8] | (high >> i / 8 % 4 * 3 & 7) << 8;
    out[i] = odd_scaled(d, high >> 12 & 7, iq1_level(entry, i, high >> 15));
  }
}

// Each entry has a nibble with its top 3 bits and its direction. Each 64 columns have 16 bits: four scales,
// and a nibble of d.
void decode_iq1_m(float* out, const uint8_t* block) {
  uint16_t half = 0;
  for (int i = 0; i < 4; ++i) half |= block[49 + 2 * i] >> 4 << 4 * i;
  const float d = half_to_float(half) / 8;
  for (int i = 0; i < 256; ++i) {
    const int high = field<4, 1>(block + 32, i / 8), scales = read_as<uint16_t>(block + 48 + i / 64 * 2);
    out[i] =
        odd_scaled(d, scales >> i / 16 % 4 * 3 & 7, iq1_level(block[i / 8] | (high & 7) << 8, i, high >> 3));
  }
}

// Each 32 columns have four entries, and a word with their signs and a scale.
void decode_iq2_xxs(float* out, const uint8_t* block) {
  const float d = half_at(block) / 8;
  for (int i = 0; i < 256; ++i) {
    const uint8_t* part = block + 2 + i / 32 * 8;
    const auto word = read_as<uint32_t>(part + 4);
    const int size = kIq2Sizes[rank_of(kIq2XxsBook, part[i / 8 % 4], i)];
    out[i] = odd_scaled(d, word >> 28, size, even_sign(word >> i / 8 % 4 * 7, i));
  }
}

void decode_iq2_xs(float* out, const uint8_t* block) {
  const float d = half_at(block) / 8;
  for (int i = 0; i < 256; ++i) {
    const uint32_t code = read_as<uint16_t>(block + 2 + i / 8 * 2);
    const int size = kIq2Sizes[rank_of(kIq2XsBook, code & 511, i)];
    out[i] = odd_scaled(d, field<4, 1>(block + 66, i / 16), size, even_sign(code >> 9, i));
  }
}

void decode_iq2_s(float* out, const uint8_t* block) {
  const float d = half_at(block) / 8;
  for (int i = 0; i < 256; ++i) {
    const int size = kIq2Sizes[rank_of(kIq2SBook, block[2 + i / 8] | field<2, 1>(block + 66, i / 8) << 8, i)];
    out[i] = odd_scaled(d, field<4, 1>(block + 74, i / 16), size, field<1, 1>(block + 34, i));
  }
}

void decode_iq3_xxs(float* out, const uint8_t* block) {
  const float d = half_at(block) / 2;
  for (int i = 0; i < 256; ++i) {
    const auto word = read_as<uint32_t>(block + 66 + i / 32 * 4);
    const int size = kIq3XxsSizes[rank_of(kIq3XxsBook, block[2 + i / 4], i)];
    out[i] = odd_scaled(d, word >> 28, size, even_sign(word >> i / 8 % 4 * 7, i));
  }
}

void decode_iq3_s(float* out, const uint8_t* block) {
  const float d = half_at(block);
  for (int i = 0; i < 256; ++i) {
    const int size =
        kIq3SSizes[rank_of(kIq3SBook, block[2 + i / 4] | field<1, 1>(block + 66, i / 4) << 8, i)];
    out[i] = odd_scaled(d, field<4, 1>(block + 106, i / 32), size, field<1, 1>(block + 74, i));
  }
}

void decode_tq1_0(float* out, const uint8_t* block) {
  const float d = half_at(block + 52);
  for (int i = 0; i < 256; ++i) {
    const Trit trit = kTrits.of[i];
    const int code = block[trit.byte] * trit.factor % 256 * 3 / 256;
    out[i] = d * static_cast<float>(code - 1);
  }
}

void decode_tq2_0(float* out, const uint8_t* block) {
  const float d = half_at(block + 64);
  for (int i = 0; i < 256; ++i) out[i] = d * static_cast<float>(field<2, 32>(block, i) - 1);
}

void decode_q1_0(float* out, const uint8_t* block) {
  const float d = half_at(block);
  for (int i = 0; i < 128; ++i) out[i] = field<1, 1>(block + 2, i) != 0 ? d : -d;
}

void decode_q2_0(float* out, const uint8_t* block) {
  const float d = half_at(block);
  for (int i = 0; i < 64; ++i) out[i] = d * static_cast<float>(field<2, 1>(block + 2, i) - 1);
}

constexpr auto kFormats = std::to_array<Format>({
    {0, "F32", 1, 4, decode_f32},
    {1, "F16", 1, 2, decode_f16},
    {30, "BF16", 1, 2, decode_bf16},
    {2, "Q4_0", 32, 18, decode_flat<4, false>},
    {3, "Q4_1", 32, 20, decode_flat<4, true>},
    {6, "Q5_0", 32, 22, decode_flat<5, false>},
    {7, "Q5_1", 32, 24, decode_flat<5, true>},
    {8, "Q8_0", 32, 34, decode_q8_0},
    {10, "Q2_K", 256, 84, decode_q2_k},
    {11, "Q3_K", 256, 110, decode_q3_k},
    {12, "Q4_K", 256, 144, decode_q45_k<4>},
    {13, "Q5_K", 256, 176, decode_q45_k<5>},
    {14, "Q6_K", 256, 210, decode_q6_k},
    {16, "IQ2_XXS", 256, 66, decode_iq2_xxs},
    {17, "IQ2_XS", 256, 74, decode_iq2_xs},
    {18, "IQ3_XXS", 256, 98, decode_iq3_xxs},
    {19, "IQ1_S", 256, 50, decode_iq1_s},
    {20, "IQ4_NL", 32, 18, decode_iq4_nl},
    {21, "IQ3_S", 256, 110, decode_iq3_s},
    {22, "IQ2_S", 256, 82, decode_iq2_s},
    {23, "IQ4_XS", 256, 136, decode_iq4_xs},
    {24, "I8", 1, 1},
    {25, "I16", 1, 2},
    {26, "I32", 1, 4},
    {27, "I64", 1, 8},
    {28, "F64", 1, 8},
    {29, "IQ1_M", 256, 56, decode_iq1_m},
    {34, "TQ1_0", 256, 54, decode_tq1_0},
    {35, "TQ2_0", 256, 66, decode_tq2_0},
    {39, "MXFP4", 32, 17, decode_mxfp4},
    {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18, decode_q1_0},
    {42, "Q2_0", 64, 18, decode_q2_0},
    {43, "F8_E4M3", 1, 1},
});

}  // namespace

const Format* find_format(uint32_t id) {
  for (const Format& format : kFormats) {
    if (format.id == id) return &format;
  }
  return nullptr;
}

const Format& format_named(std::string_view name) {
  std::string names;
  for (const Format& format : kFormats) {
    if (!format.runs()) continue;
    if (format.name == name) return format;
    names += text(names.empty() ? "" : ", ", format.name);
  }
  fail<std::invalid_argument>("the format must be one of ", names, ", not '", name, "'");
}

void dequantize(const Format& format, float* out, const uint8_t* blocks, size_t values) {
  for (size_t i = 0; i < values; i += format.block_values, blocks += format.block_bytes) {
    format.decode(out + i, blocks);
  }
}

}  // namespace llamacore
