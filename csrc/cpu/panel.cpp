#include "cpu/panel.h"

#include <array>
#include <vector>

#include "base/bits.h"
#include "cpu/kernel_set.h"

namespace llamacore {
namespace {

// The bytes of a block from `first` to `end` are words, and the others are 16-bit floats.
struct Words {
  size_t first, end;
  bool fifth_bits = false;  // the first word has a bit for each of 32 columns
};

Words words_of(const Format& format) {
  const auto size = static_cast<size_t>(format.block_bytes);
  switch (format.type()) {
    case Type::kF32: return {0, size};
    case Type::kF16:
    case Type::kBF16:
    case Type::kQ4_0:
    case Type::kQ8_0: return {2, size};
    case Type::kQ4_1:
    case Type::kQ4_K:
    case Type::kQ5_K: return {4, size};
    case Type::kQ5_0: return {2, size, true};
    case Type::kQ5_1: return {4, size, true};
    case Type::kQ2_K: return {0, size - 4};
    case Type::kQ3_K:
    case Type::kQ6_K: return {0, size - 2};
  }
  return {0, size};
}

// The file has column 4g + c's fifth bit at bit 4g + c, and the kernels want it at bit g of byte c.
// Each of these swaps exchanges two bits of that index.
struct Swap {
  uint32_t mask;
  int distance;

  uint32_t operator()(uint32_t x) const {
    const uint32_t differ = (x ^ x >> distance) & mask;
    return x ^ differ ^ differ << distance;
  }
};
constexpr auto kSwaps = std::to_array<Swap>({{0x0A0A0A0A, 3}, {0x00CC00CC, 6}, {0x0000F0F0, 12}, {0x0000FF00, 8}});

template <class Unit>
void interleave(uint8_t* panel, const uint8_t* source, size_t first, size_t end, size_t row_bytes) {
  for (size_t at = first; at < end; at += sizeof(Unit)) {
    std::array<Unit, kPanelRows> line{};
#pragma GCC unroll 16
    for (size_t row = 0; row < kPanelRows; ++row) line[row] = read_as<Unit>(source + row * row_bytes + at);
    write_as(panel + kPanelRows * at, line);
  }
}

void pack_whole_panel(uint8_t* panel, const Format& format, const uint8_t* source, size_t row_bytes) {
  const Words words = words_of(format);
  if (words.first == words.end) return interleave<uint16_t>(panel, source, 0, row_bytes, row_bytes);
  for (size_t block = 0; block < row_bytes; block += format.block_bytes) {
    interleave<uint16_t>(panel, source, block, block + words.first, row_bytes);
    interleave<uint32_t>(panel, source, block + words.first, block + words.end, row_bytes);
    interleave<uint16_t>(panel, source, block + words.end, block + format.block_bytes, row_bytes);
    if (!words.fifth_bits) continue;
    uint8_t* line = panel + kPanelRows * (block + words.first);
    auto bits = read_as<std::array<uint32_t, kPanelRows>>(line);
    for (const Swap swap : kSwaps) {
      for (uint32_t& word : bits) word = swap(word);
    }
    write_as(line, bits);
  }
}

}  // namespace

void pack_panel(uint8_t* panel, const Format& format, const uint8_t* source, int rows, size_t row_bytes) {
  if (rows == kPanelRows) return pack_whole_panel(panel, format, source, row_bytes);
  std::vector<uint8_t> padded(source, source + rows * row_bytes);
  padded.resize(kPanelRows * row_bytes);
  pack_whole_panel(panel, format, padded.data(), row_bytes);
}

void unpack_row(uint8_t* out, const Format& format, const uint8_t* panel, int row, size_t row_bytes) {
  const Words words = words_of(format);
  for (size_t at = 0; at < row_bytes;) {
    const size_t within = at % format.block_bytes;
    const size_t size = within >= words.first && within < words.end ? 4 : 2;
    std::memcpy(out + at, panel + kPanelRows * at + row * size, size);
    if (words.fifth_bits && within == words.first) {
      for (auto swap = kSwaps.rbegin(); swap != kSwaps.rend(); ++swap) write_as(out + at, (*swap)(read_as<uint32_t>(out + at)));
    }
    at += size;
  }
}

}  // namespace llamacore
