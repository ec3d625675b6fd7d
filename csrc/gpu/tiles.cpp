#include "gpu/tiles.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/bits.h"
#include "base/error.h"
#include "gpu/kernels/args.h"
#include "quant/levels.h"

namespace llamacore {
namespace {

using enum Type;

constexpr auto kFormats = std::to_array<TileFormat>({
    {kF32, 32, 0, 0, 1, false, false},
    {kF16, 16, 0, 0, 1, false, false},
    {kBF16, 16, 0, 0, 1, false, false},
    {kQ4_0, 4, 8, 2, 1, false, false},
    {kQ4_1, 4, 0, 4, 1, false, true},
    {kQ5_0, 5, 16, 2, 1, false, false},
    {kQ5_1, 5, 0, 4, 1, false, true},
    {kQ8_0, 8, 128, 2, 1, false, false},
    {kQ2_K, 2, 0, 2, 2, true, true},
    {kQ3_K, 3, 4, 2, 2, true, false},
    {kQ4_K, 4, 0, 2, 1, true, true},
    {kQ5_K, 5, 0, 2, 1, true, true},
    {kQ6_K, 6, 32, 2, 2, true, false},
    {kIQ4_NL, 4, 128, 2, 1, false, false},
    {kIQ4_XS, 4, 128, 1, 1, true, false},
    {kMXFP4, 4, 128, 1, 1, false, false},
});

constexpr size_t kSuperBytes = 4 * size_t{PANEL_ROWS};
constexpr uint32_t kOnes = 0x01010101;

constexpr size_t tile_bytes(const TileFormat& f) {
  return static_cast<size_t>(4 * f.bits + f.sub_bytes) * LANES;
}

struct Chunk {
  std::array<uint32_t, 8> quads{};  // four codes each
  uint32_t sub = 0, super = 0;
};

// Four of the fields that `field` in quant/format.cpp reads, from the one at i on.
template <int Bits, int Span>
uint32_t fields(const uint8_t* bytes, int i) {
  constexpr int kPerByte = 8 / Bits;
  return read_as<uint32_t>(bytes + i / (Span * kPerByte) * Span + i % Span) >> (i / Span % kPerByte * Bits) &
         ((1U << Bits) - 1) * kOnes;
}

// Chunk c of a block.
template <Type T>
Chunk read_chunk(const uint8_t* block, int c) {
  Chunk out;
  for (int j = 0; j < 8; ++j) {
    const int i = 32 * c + 4 * j;
    const auto fifth = [&](int at) {
      return ((read_as<uint32_t>(block + at) >> i & 15) * 0x204081 & kOnes) << 4;
    };
    uint32_t& quad = out.quads[j];
    if (T == kQ4_0 || T == kIQ4_NL) quad = fields<4, 16>(block + 2, i);
    if (T == kQ4_1) quad = fields<4, 16>(block + 4, i);
    if (T == kQ5_0) quad = fields<4, 16>(block + 6, i) | fifth(2);
    if (T == kQ5_1) quad = fields<4, 16>(block + 8, i) | fifth(4);
    if (T == kQ8_0) quad = read_as<uint32_t>(block + 2 + i) ^ 128 * kOnes;
    if (T == kMXFP4) quad = fields<4, 16>(block + 1, i);
    if (T == kIQ4_XS) quad = fields<4, 16>(block + 8, i);
    if (T == kQ2_K) quad = fields<2, 32>(block + 16, i);
    if (T == kQ3_K) quad = fields<2, 32>(block + 32, i) | fields<1, 32>(block, i) << 2;
    if (T == kQ4_K) quad = fields<4, 32>(block + 16, i);
    if (T == kQ5_K) quad = fields<4, 32>(block + 48, i) | fields<1, 32>(block + 16, i) << 4;
    if (T == kQ6_K) quad = fields<4, 64>(block, i) | fields<2, 32>(block + 128, i) << 4;
  }
  const auto half = [&](int at) { return read_as<uint16_t>(block + at); };
  const auto signed_six = [](int low, int high) {
    return static_cast<uint32_t>(((low & 15) | (high & 3) << 4) - 32) & 255;
  };
  if (T == kQ2_K) {
    out.sub = half(2 * c), out.super = read_as<uint32_t>(block + 80);
  } else if (T == kQ3_K) {
    for (const int s : {2 * c + 1, 2 * c})
      out.sub = out.sub << 8 | signed_six(block[96 + s % 8] >> s / 8 * 4, block[104 + s % 4] >> s / 4 * 2);
    out.super = half(108);
  } else if (T == kQ4_K || T == kQ5_K) {
    const auto [scale, min] = six_bit_scales(block + 4, c);
    out.sub = scale | min << 8, out.super = read_as<uint32_t>(block);
  } else if (T == kQ6_K) {
    out.sub = half(192 + 2 * c), out.super = half(208);
  } else if (T == kIQ4_XS) {
    out.sub = signed_six(block[4 + c / 2] >> c % 2 * 4, half(2) >> 2 * c), out.super = half(0);
  } else {
    out.sub = T == kMXFP4 ? block[0] : T == kQ4_1 || T == kQ5_1 ? read_as<uint32_t>(block) : half(0);
  }
  return out;
}

template <int Bits>
void write_codes(uint8_t* tile, size_t lane, const std::array<uint32_t, 8>& quads) {
  std::array<uint32_t, Bits> words{};
  for (int j = 0; j < 8; ++j) {
    if constexpr (Bits == 8) words[j] = quads[j];
    if constexpr ((Bits & 4) != 0) words[j / 2] |= (quads[j] & 15 * kOnes) << j % 2 * 4;
    if constexpr ((Bits & 2) != 0)
      words[(Bits & 4) + j / 4] |= (quads[j] >> (Bits & 4) & 3 * kOnes) << j % 4 * 2;
    if constexpr ((Bits & 1) != 0) words[Bits - 1] |= (quads[j] >> (Bits - 1) & kOnes) << j;
  }
  for (size_t at = 0, count = 0; at < Bits; at += count) {
    count = std::min<size_t>(4, std::bit_floor(Bits - at));
    std::memcpy(tile + 4 * (at * LANES + count * lane), &words[at], 4 * count);
  }
}

// The larger of `largest` and the sizes of two floats of 16 bits, unless they are not finite.
uint32_t larger_finite(uint32_t largest, uint32_t pair, uint32_t infinity) {
  for (const uint32_t size : {pair & 0x7FFF, pair >> 16 & 0x7FFF})
    largest = std::max(largest, size < infinity ? size : 0);
  return largest;
}

template <TileFormat F>
float pack_row(uint8_t* panel, int row, const Format& format, const uint8_t* source, int cols) {
  uint32_t largest = 0;
  for (int c = 0; 32 * c < cols; ++c) {
    uint8_t* tile = panel + c / 4 * tile_bytes(F) + (F.nested ? (c / 8 + 1) * kSuperBytes : 0);
    const size_t lane = 4 * row + c % 4;
    if constexpr (F.bits > 8) {
      const size_t bytes = format.bytes(std::min(32, cols - 32 * c));
      std::array<uint32_t, F.bits> words{};
      std::memcpy(words.data(), source + format.bytes(32) * c, bytes);
      for (size_t i = 0; i < F.bits; i += 4) std::memcpy(tile + 4 * (i * LANES + 4 * lane), &words[i], 16);
      for (size_t i = 0; i < F.bits && F.type == kBF16; ++i)
        largest = larger_finite(largest, words[i], 0x7F80);
    } else {
      const Chunk chunk =
          read_chunk<F.type>(source + (F.nested ? c / 8 : c) * format.block_bytes, F.nested ? c % 8 : 0);
      write_codes<F.bits>(tile, lane, chunk.quads);
      std::memcpy(tile + 4 * F.bits * LANES + F.sub_bytes * lane, &chunk.sub, F.sub_bytes);
      if (F.nested) write_as(panel + c / 8 * (2 * tile_bytes(F) + kSuperBytes) + 4 * row, chunk.super);
      largest = larger_finite(largest, F.nested ? chunk.super : chunk.sub, 0x7C00);
    }
  }
  if (F.type == kBF16) return bfloat_to_float(static_cast<uint16_t>(largest));
  if (F.type == kMXFP4) return std::ldexp(1.0F, std::min(static_cast<int>(largest) - 124, 127));
  return half_to_float(static_cast<uint16_t>(largest)) *
         static_cast<float>(std::max(F.zero, 1 << F.bits % 16) * (F.nested ? 128 : 1));
}

using RowPacker = float (*)(uint8_t*, int, const Format&, const uint8_t*, int);
constexpr auto kPackers = []<size_t... I>(std::index_sequence<I...>) {
  return std::array<RowPacker, sizeof...(I)>{pack_row<kFormats[I]>...};
}(std::make_index_sequence<kFormats.size()>());

}  // namespace

size_t TileFormat::panel_bytes(int cols) const {
  const size_t tiles = ceil_div<int>(cols, TILE_COLS);
  return tiles * tile_bytes(*this) + (nested ? tiles / 2 * kSuperBytes : 0);
}

std::string TileFormat::defines() const {
  std::string out =
      text("#define BITS ", bits, "\n#define ZERO ", zero, "\n#define SUB_BYTES ", sub_bytes,
           "\n#define PARTS ", parts, "\n#define NESTED ", nested, "\n#define MINS ", mins,
           "\n#define BFLOAT ", type == kBF16, "\n#define TILE_BYTES ", tile_bytes(*this), "\n");
  if (bits != 4 || zero != 128) return out;
  const auto* levels = reinterpret_cast<const uint8_t*>((type == kMXFP4 ? kFp4Levels : kIq4Levels).of);
  const auto word = [&](size_t i) { return text(read_as<uint32_t>(levels + 4 * i) ^ 128 * kOnes, "U"); };
  return text(out, "#define LEVELS ", word(0), ", ", word(1), ", ", word(2), ", ", word(3), "\n");
}

std::span<const TileFormat> tile_formats() { return kFormats; }

const TileFormat* tile_format(const Format& format) {
  const auto found = std::ranges::find(kFormats, format.type(), &TileFormat::type);
  return found != kFormats.end() ? &*found : nullptr;
}

float pack_tiles(uint8_t* panel, const Format& format, const uint8_t* source, int rows, int cols) {
  const TileFormat* tiles = tile_format(format);
  if (rows < PANEL_ROWS || cols % TILE_COLS != 0) std::memset(panel, 0, tiles->panel_bytes(cols));
  float largest = 0;
  for (int row = 0; row < rows; ++row)
    largest = std::max(largest, kPackers[tiles - kFormats.data()](panel, row, format,
                                                                  source + row * format.bytes(cols), cols));
  return largest;
}

}  // namespace llamacore
