#include "gpu/tiles.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/bits.h"
#include "base/error.h"
#include "gpu/kernels/args.h"
#include "quant/codebooks.h"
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
    {kQ1_0, 1, 1, 2, 1, false, false, 4},
    {kQ2_0, 2, 1, 2, 1, false, false, 2},
    {kTQ1_0, 2, 1, 2, 1, false, false, 4},
    {kTQ2_0, 2, 1, 2, 1, false, false, 4},
    {kIQ1_S, 1, 64, 2, 1, true, false, 1, 11, 0, 8},
    {kIQ1_M, 1, 64, 3, 2, true, false, 1, 11, 0, 8},
    {kIQ2_XXS, 2, 64, 0, 1, true, false, 1, 8, 7, 8},
    {kIQ2_XS, 2, 64, 1, 2, true, false, 1, 9, 7, 8},
    {kIQ2_S, 2, 64, 2, 2, true, false, 1, 10, 8, 8},
    {kIQ3_XXS, 3, 64, 0, 1, true, false, 1, 8, 7, 2},
    {kIQ3_S, 3, 64, 2, 1, true, false, 1, 9, 8, 1},
});

constexpr size_t kSuperBytes = 4 * size_t{PANEL_ROWS};
constexpr uint32_t kOnes = 0x01010101;

constexpr size_t tile_bytes(const TileFormat& f) {
  return static_cast<size_t>(4 * f.bits * f.sharing + f.sub_bytes) * LANES / f.sharing;
}

constexpr size_t header_bytes(const TileFormat& f) { return f.index_bits != 0 ? PANEL_HEADER : 0; }

struct Chunk {
  std::array<uint32_t, 8> words{};
  uint32_t sub = 0, super = 0;
};

// Four of the fields that `field` in quant/format.cpp reads, from the one at i on.
template <int Bits, int Span>
uint32_t fields(const uint8_t* bytes, int i) {
  constexpr int kPerByte = 8 / Bits;
  return read_as<uint32_t>(bytes + i / (Span * kPerByte) * Span + i % Span) >> (i / Span % kPerByte * Bits) &
         ((1U << Bits) - 1) * kOnes;
}

// The four low bits, one in each byte.
uint32_t spread(uint32_t bits) { return (bits & 15) * 0x204081 & kOnes; }

// The codes of TQ1_0 from column i on, which are the same digit of four bytes.
uint32_t trits(const uint8_t* block, int i) {
  const Trit trit = kTrits.of[i];
  const auto two = [&](uint32_t bytes) {
    return ((bytes & 0xFF00FF) * trit.factor & 0xFF00FF) * 3 & 0x3000300;
  };
  const auto four = read_as<uint32_t>(block + trit.byte);
  return two(four) >> 8 | two(four >> 8);
}

// Adds the codes of columns 4j to 4j + 3, a byte each.
template <int Bits>
void put_codes(std::array<uint32_t, 8>& words, int j, uint32_t quad) {
  if constexpr (Bits == 8) words[j] = quad;
  if constexpr ((Bits & 4) != 0) words[j / 2] |= (quad & 15 * kOnes) << j % 2 * 4;
  if constexpr ((Bits & 2) != 0) words[(Bits & 4) + j / 4] |= (quad >> (Bits & 4) & 3 * kOnes) << j % 4 * 2;
  if constexpr ((Bits & 1) != 0) words[Bits - 1] |= (quad >> (Bits - 1) & kOnes) << j;
}

// Chunk c of a block.
template <Type T, int Bits>
Chunk read_codes(const uint8_t* block, int c) {
  Chunk out;
  for (int j = 0; j < 8; ++j) {
    const int i = 32 * c + 4 * j;
    const auto fifth = [&](int at) { return spread(read_as<uint32_t>(block + at) >> i) << 4; };
    uint32_t quad = 0;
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
    if (T == kQ1_0) quad = spread(block[2 + i / 8] >> i % 8);
    if (T == kTQ1_0) quad = trits(block, i);
    if (T == kTQ2_0) quad = fields<2, 32>(block, i);
    for (int k = 0; T == kQ2_0 && k < 4; ++k) quad |= (block[2 + i / 4] >> 2 * k & 3U) << 8 * k;
    put_codes<Bits>(out.words, j, quad);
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
  } else if (T == kTQ1_0 || T == kTQ2_0) {
    out.sub = half(T == kTQ1_0 ? 52 : 64);
  } else {
    out.sub = T == kMXFP4 ? block[0] : T == kQ4_1 || T == kQ5_1 ? read_as<uint32_t>(block) : half(0);
  }
  return out;
}

// The same in a codebook format.
template <TileFormat F>
Chunk read_indexes(const uint8_t* block, int c) {
  const auto half = [&](int at) -> uint32_t { return read_as<uint16_t>(block + at); };
  const auto word = [&](int at) { return read_as<uint32_t>(block + at); };
  Chunk out{.super = half(0)};
  uint32_t signs = 0;  // in the order of the columns
  if (F.type == kIQ1_S) {
    const uint32_t high = half(34 + 2 * c);
    out.words[0] = word(2 + 4 * c), out.sub = (high >> 12 & 7) | (high & 0xFFF) << 3 | (high & 0x8000);
  } else if (F.type == kIQ1_M) {
    out = {.words = {word(4 * c)}, .sub = half(48 + c / 2 * 2) >> c % 2 * 6 & 63};
    for (int e = 0; e < 4; ++e) {
      const uint32_t high = half(32 + 2 * c) >> 4 * e;
      out.sub |= (high & 7) << (6 + 3 * e) | (high >> 3 & 1) << (18 + e);
      out.super |= half(48 + 2 * e) >> 12 << 4 * e;
    }
  } else if (F.type == kIQ2_XXS) {
    out.words[0] = word(2 + 8 * c), signs = word(6 + 8 * c), out.sub = signs >> 28;
  } else if (F.type == kIQ2_XS) {
    out.sub = block[66 + c];
    for (int e = 0; e < 4; ++e) {
      const uint32_t code = half(2 + 8 * c + 2 * e);
      out.words[0] |= (code & 255) << 8 * e, out.sub |= (code >> 8 & 1) << (8 + e);
      signs |= code >> 9 << 7 * e;
    }
  } else if (F.type == kIQ2_S) {
    out.words[0] = word(2 + 4 * c), signs = word(34 + 4 * c), out.sub = block[74 + c] | block[66 + c] << 8;
  } else {
    out.words = {word(2 + 8 * c), word(6 + 8 * c)}, signs = word((F.type == kIQ3_S ? 74 : 66) + 4 * c);
    out.sub = F.type == kIQ3_S ? (block[106 + c / 2] >> c % 2 * 4 & 15) | block[66 + c] << 4 : signs >> 28;
  }
  for (int e = 0; F.sign_bits != 0 && e < 4; ++e) {
    const uint32_t eight = signs >> F.sign_bits * e & ((1U << F.sign_bits) - 1);
    out.words[F.bits - 1] |= (spread(eight) | spread(eight >> 4) << 4) << e;
  }
  if (F.sign_bits == 7) out.words[F.bits - 1] |= out.sub << 28, out.sub >>= 4;
  return out;
}

// Cuts one lane's bytes into planes, the widest first.
template <size_t Bytes, size_t Lanes>
void write_planes(uint8_t* planes, size_t lane, const void* bytes) {
  if constexpr (Bytes > 0) {
    constexpr size_t kWidth = std::min<size_t>(16, std::bit_floor(Bytes));
    std::memcpy(planes + kWidth * lane, bytes, kWidth);
    write_planes<Bytes - kWidth, Lanes>(planes + kWidth * Lanes, lane,
                                        static_cast<const uint8_t*>(bytes) + kWidth);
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
  uint32_t largest = 0, largest_min = 0;
  const int shift = std::countr_zero(static_cast<unsigned>(format.block_values / 32));  // from chunk to block
  for (int c = 0; 32 * c < cols; ++c) {
    uint8_t* tile = panel + c / 4 * tile_bytes(F) + (F.nested ? (c / 8 + 1) * kSuperBytes : 0);
    const size_t lane = 4 * row + c % 4;
    if constexpr (F.bits > 8) {
      const size_t bytes = format.bytes(std::min(32, cols - 32 * c));
      std::array<uint32_t, F.bits> words{};
      std::memcpy(words.data(), source + format.bytes(32) * c, bytes);
      write_planes<sizeof words, LANES>(tile, lane, words.data());
      for (size_t i = 0; i < F.bits && F.type == kBF16; ++i)
        largest = larger_finite(largest, words[i], 0x7F80);
    } else {
      const uint8_t* block = source + (c >> shift) * format.block_bytes;
      const int within = c & ((1 << shift) - 1);
      const Chunk chunk =
          F.index_bits != 0 ? read_indexes<F>(block, within) : read_codes<F.type, F.bits>(block, within);
      write_planes<size_t{4} * F.bits, LANES>(tile, lane, chunk.words.data());
      write_planes<F.sub_bytes, LANES / F.sharing>(tile + 4 * F.bits * LANES, lane / F.sharing, &chunk.sub);
      if (F.nested) write_as(panel + c / 8 * (2 * tile_bytes(F) + kSuperBytes) + 4 * row, chunk.super);
      const uint32_t scales = F.nested ? chunk.super : chunk.sub;
      largest = larger_finite(largest, scales & 0xFFFF, 0x7C00);
      largest_min = larger_finite(largest_min, scales >> 16, 0x7C00);
    }
  }
  if (F.type == kBF16) return bfloat_to_float(static_cast<uint16_t>(largest));
  if (F.type == kMXFP4) return std::ldexp(1.0F, static_cast<int>(largest) - 128);
  const int most_step = F.index_bits != 0 ? 32 / F.divisor : !F.nested ? 1 : F.mins ? 64 : 128;
  return static_cast<float>(most_step) *
         std::max(half_to_float(static_cast<uint16_t>(largest)),
                  half_to_float(static_cast<uint16_t>(largest_min)) * 0x1p-20F);
}

template <class Book>
std::vector<uint8_t> codes_of(const Book& book, std::span<const int> sizes, int zero = 0) {
  std::vector<uint8_t> out(Book::kEntries * Book::kWidth);
  for (int i = 0; i < std::ssize(out); ++i)
    out[i] = static_cast<uint8_t>(zero + sizes[rank_of(book, i / Book::kWidth, i)]);
  return out;
}

using RowPacker = float (*)(uint8_t*, int, const Format&, const uint8_t*, int);
constexpr auto kPackers = []<size_t... I>(std::index_sequence<I...>) {
  return std::array<RowPacker, sizeof...(I)>{pack_row<kFormats[I]>...};
}(std::make_index_sequence<kFormats.size()>());

}  // namespace

size_t TileFormat::panel_bytes(int cols) const {
  const size_t tiles = ceil_div<int>(cols, TILE_COLS);
  return header_bytes(*this) + tiles * tile_bytes(*this) + (nested ? tiles / 2 * kSuperBytes : 0);
}

std::string TileFormat::defines() const {
  std::string out = text("#define BITS ", bits, "\n#define ZERO ", zero, "\n#define SUB_BYTES ", sub_bytes,
                         "\n#define PARTS ", parts, "\n#define NESTED ", nested, "\n#define MINS ", mins,
                         "\n#define BFLOAT ", type == kBF16, "\n#define TILE_BYTES ", tile_bytes(*this),
                         "\n#define SHARING ", sharing, "\n#define INDEX_BITS ", index_bits,
                         "\n#define SIGN_BITS ", sign_bits, "\n#define DIVISOR ", divisor, "\n");
  if (bits != 4 || zero != 128) return out;
  const auto* levels = reinterpret_cast<const uint8_t*>((type == kMXFP4 ? kFp4Levels : kIq4Levels).of);
  const auto word = [&](size_t i) { return text(read_as<uint32_t>(levels + 4 * i) ^ 128 * kOnes, "U"); };
  return text(out, "#define LEVELS ", word(0), ", ", word(1), ", ", word(2), ", ", word(3), "\n");
}

std::vector<uint8_t> TileFormat::trailer(int cols, bool in_twos) const {
  if (type == kIQ1_S || type == kIQ1_M) return codes_of(kIq1Book, std::array{-7, 1, 9}, zero);  // moved up
  if (type == kIQ2_XXS) return codes_of(kIq2XxsBook, kIq2Sizes);
  if (type == kIQ2_XS) return codes_of(kIq2XsBook, kIq2Sizes);
  if (type == kIQ2_S) return codes_of(kIq2SBook, kIq2Sizes);
  if (type == kIQ3_XXS) return codes_of(kIq3XxsBook, kIq3XxsSizes);
  if (type == kIQ3_S) return codes_of(kIq3SBook, kIq3SSizes);
  return std::vector<uint8_t>(in_twos ? ceil_div<int>(cols, TILE_COLS) % 2 * tile_bytes(*this) : 0);
}

std::span<const TileFormat> tile_formats() { return kFormats; }

const TileFormat& tile_format(const Format& format) {
  const auto found = std::ranges::find(kFormats, format.type(), &TileFormat::type);
  if (found == kFormats.end()) fail<std::logic_error>(format.name, " has no tile layout");
  return *found;
}

float pack_tiles(uint8_t* panel, const Format& format, const uint8_t* source, int rows, int cols,
                 size_t panels_left) {
  const TileFormat& tiles = tile_format(format);
  const size_t bytes = tiles.panel_bytes(cols), header = header_bytes(tiles);
  std::memset(panel, 0, rows < PANEL_ROWS || cols % TILE_COLS != 0 ? bytes : header);
  if (header != 0) write_as(panel, static_cast<uint32_t>(panels_left * bytes / PANEL_HEADER));
  float largest = 0;
  for (int row = 0; row < rows; ++row)
    largest = std::max(largest, kPackers[&tiles - kFormats.data()](panel + header, row, format,
                                                                   source + row * format.bytes(cols), cols));
  return largest;
}

}  // namespace llamacore
