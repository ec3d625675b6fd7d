// How a format's block is laid out in a panel.
//
// A panel interleaves kPanelRows rows without changing a bit of their blocks. Each 4-byte word, or shorter
// scale, of a block stands beside the same one of the other rows, so a vector load has one row in each lane
// and 4 columns in a word. The fields come in the order in which the kernels first read them, since the
// processor's prefetcher follows only a steady walk: Q6_K in the file's order generates at half the speed.
//
// All of it has internal linkage, since the per-instruction-set kernels include this file.
#pragma once

#include "quant/type.h"

namespace llamacore {
namespace {

enum class Unit : uint8_t {
  kWord,
  kHalf,
  kByte,
  // A word with column 4g + c's bit at 4g + c in the file, and at bit g of byte c in a panel.
  kColumnBits,
  // Likewise with 2 bits for each column: pair 4g + c becomes pair g of byte c.
  kColumnPairs,
};

struct Field {
  int offset = 0;  // in the file's block
  int bytes = 0;
  Unit unit = Unit::kWord;
};

constexpr int kMostFields = 14;

struct PanelOrder {
  Field fields[kMostFields];
};

constexpr int size_of(Unit unit) { return unit == Unit::kByte ? 1 : unit == Unit::kHalf ? 2 : 4; }

constexpr int bytes_of(const PanelOrder& order) {
  int bytes = 0;
  for (const Field& field : order.fields) bytes += field.bytes;
  return bytes;
}

// Exchanges two bits of the index of a bit, in a word or in each of a vector's.
template <class Words>
constexpr Words swap_bits(Words x, uint32_t mask, int distance) {
  const Words differ = (x ^ x >> distance) & mask;
  return x ^ differ ^ differ << distance;
}

template <class Words>
constexpr Words to_panel(Words x, Unit unit) {
  if (unit == Unit::kWord) return x;
  if (unit == Unit::kColumnBits) x = swap_bits(x, 0x0A0A0A0A, 3);
  x = swap_bits(swap_bits(x, 0x00CC00CC, 6), 0x0000F0F0, 12);
  return unit == Unit::kColumnBits ? swap_bits(x, 0x0000FF00, 8) : x;
}

template <class Words>
constexpr Words from_panel(Words x, Unit unit) {
  if (unit == Unit::kWord) return x;
  if (unit == Unit::kColumnBits) x = swap_bits(x, 0x0000FF00, 8);
  x = swap_bits(swap_bits(x, 0x0000F0F0, 12), 0x00CC00CC, 6);
  return unit == Unit::kColumnBits ? swap_bits(x, 0x0A0A0A0A, 3) : x;
}

constexpr PanelOrder panel_order(Type type) {
  using enum Unit;
  switch (type) {
    case Type::kF32:
      return {{{0, 4}}};
    case Type::kF16:
    case Type::kBF16:
      return {{{0, 2, kHalf}}};
    case Type::kQ4_0:
    case Type::kIQ4_NL:
      return {{{0, 2, kHalf}, {2, 16}}};
    case Type::kQ4_1:
      return {{{0, 4, kHalf}, {4, 16}}};
    case Type::kQ5_0:
      return {{{0, 2, kHalf}, {2, 4, kColumnBits}, {6, 16}}};
    case Type::kQ5_1:
      return {{{0, 4, kHalf}, {4, 4, kColumnBits}, {8, 16}}};
    case Type::kQ8_0:
      return {{{0, 2, kHalf}, {2, 32}}};
    case Type::kMXFP4:
      return {{{0, 1, kByte}, {1, 16}}};
    case Type::kIQ4_XS:
      return {{{0, 4, kHalf}, {4, 132}}};
    case Type::kIQ1_S:
      return {{{0, 2, kHalf}, {2, 48}}};
    case Type::kIQ1_M:
      return {{{0, 56}}};
    case Type::kIQ2_XXS:
      return {{{0, 2, kHalf}, {2, 64}}};
    case Type::kIQ2_XS:
      return {{{0, 2, kHalf}, {2, 72}}};
    case Type::kIQ2_S:
      return {{{0, 2, kHalf}, {2, 80}}};
    case Type::kIQ3_XXS:
      return {{{0, 2, kHalf}, {2, 96}}};
    case Type::kIQ3_S:
      return {{{0, 2, kHalf}, {2, 108}}};
    case Type::kTQ1_0:
      return {{{0, 52}, {52, 2, kHalf}}};
    case Type::kTQ2_0:
      return {{{0, 64}, {64, 2, kHalf}}};
    case Type::kQ1_0:
      return {{{0, 2, kHalf}, {2, 16, kColumnBits}}};
    case Type::kQ2_0:
      return {{{0, 2, kHalf}, {2, 16, kColumnPairs}}};
    case Type::kQ4_K:
      return {{{0, 4, kHalf}, {4, 12}, {16, 128}}};
    // These have runs of 16 columns. The even runs share their words, so they all go before the odd ones.
    case Type::kQ2_K:
      return {{{0, 32}, {48, 16}, {32, 16}, {64, 16}, {80, 4, kHalf}}};
    case Type::kQ3_K:
      return {{{96, 12}, {0, 16}, {32, 16}, {64, 16}, {16, 16}, {48, 16}, {80, 16}, {108, 2, kHalf}}};
    case Type::kQ5_K:
      return {{{0, 4, kHalf},
               {4, 28},
               {48, 16},
               {80, 16},
               {112, 16},
               {144, 16},
               {32, 16},
               {64, 16},
               {96, 16},
               {128, 16},
               {160, 16}}};
    case Type::kQ6_K:
      return {{{192, 16},
               {128, 16},
               {0, 16},
               {32, 16},
               {160, 16},
               {64, 16},
               {96, 16},
               {144, 16},
               {16, 16},
               {48, 16},
               {176, 16},
               {80, 16},
               {112, 16},
               {208, 2, kHalf}}};
  }
  return {};
}

}  // namespace
}  // namespace llamacore
