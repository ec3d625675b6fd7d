// Prompts on AMX. Its integer dot products are exact, and the floats take the steps of quant_tile.h, so every
// bit is that of the VNNI kernels.
//
// An instruction multiplies 16 tokens by a panel's 16 rows, whose layout it takes as it is. A flat format
// needs the sums of each block of 32 columns. In a nested one, the runs' scales go into the weights and the
// spans' steps into the inputs. Both are then int16, and four products of their high and low bytes sum a
// whole block.
// Q8_0's 16-bit inputs would need two products for each block, which is no faster than VNNI.
#pragma once

#include "cpu/kernels/quant_matmul.h"

namespace llamacore {
namespace {

constexpr int kTileRows = 16, kLine = 64;

// As assembly, since GCC 12's intrinsics do not say that they touch memory.
template <int Tile>
LLAMACORE_INLINE void load_tmm(const void* rows) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(size_t{kLine}), "i"(Tile) : "memory");
}
template <int Tile>
LLAMACORE_INLINE void store_tmm(void* rows) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(size_t{kLine}), "i"(Tile) : "memory");
}
template <int Tile>
LLAMACORE_INLINE void zero_tmm() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}
// `signs` has s or u for the inputs' bytes, and for the weights'.
#define LLAMACORE_TILE_DOTS(signs, sums, inputs, weights) \
  asm volatile("tdpb" #signs "d %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(inputs), "i"(weights))

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights, for a scope. Other libraries set a thread's
// tiles up only once, so they get their shapes back.
class TileShapes {
 public:
  explicit TileShapes(int columns) {
    asm volatile("sttilecfg %0" : "=m"(before_));
    Config config{1, {}, {}, {}};
    for (int tile = 0; tile < 8; ++tile) {
      config.bytes[tile] = static_cast<uint16_t>(tile / 2 == 2 ? columns : kLine);
      config.rows[tile] = static_cast<uint8_t>(tile >= 6 ? columns / 4 : kTileRows);
    }
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  ~TileShapes() { asm volatile("ldtilecfg %0" ::"m"(before_)); }
  TileShapes(const TileShapes&) = delete;
  TileShapes& operator=(const TileShapes&) = delete;

 private:
  struct alignas(kLine) Config {
    uint8_t palette, unused[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } before_{};
};

// From int16 for columns 0 and 2 and for columns 1 and 3, the four columns' low and high bytes.
LLAMACORE_INLINE U32 low_bytes(U32 even, U32 odd) { return (even & 0x00FF00FF) | (odd << 8 & 0xFF00FF00); }
LLAMACORE_INLINE U32 high_bytes(U32 even, U32 odd) { return (even >> 8 & 0x00FF00FF) | (odd & 0xFF00FF00); }

template <class S>
struct AmxTiles {
  using T = Tiles<S>;
  static constexpr int kColumns = 256, kBlocks = kColumns / S::kColumns;  // of a slab
  static constexpr int kPlanes = S::kNested ? 2 : 1;
  static constexpr int kSums = S::kNested ? 3 : 1;  // of a block, by their power of 256

  // A slab of the input is lines, [plane][quarter][token], and then a line of these for each token. A tile
  // may read on past the last token.
  struct Scales {
    uint32_t sums[greater(S::kMinPairs, 1)];
    float scale;
  };
  static constexpr size_t kLines = 4 * kPlanes + 1;
  static_assert(kBlocks * sizeof(Scales) <= kLine && 2 * (kFewTokens + 1) >= kTileRows);

  struct Slab {
    UnpackedBlock<S> blocks[kBlocks];
    U32 planes[kSlabPanels][kPlanes][kColumns / 4];
  };
  using Sums = U32[kBlocks][kSums][kTileRows];

  static size_t input_bytes(int cols) { return (cols + kColumns - 1) / kColumns * kLines * kLine; }

  __attribute__((noinline)) static void prepare(uint8_t* input, int token, int tokens, const float* row,
                                                int cols) {
    const size_t step = static_cast<size_t>(tokens) * kLine;
    for (size_t b = 0; b < static_cast<size_t>(cols / S::kColumns); ++b) {
      InputBlock<S> block{};
      quantize_block(block, row + b * S::kColumns, 0);
      uint8_t* slab = input + b / kBlocks * kLines * step + token * kLine;
      Scales scales{{}, block.scale};
      __builtin_memcpy(scales.sums, block.sums, sizeof scales.sums);
      store(slab + (kLines - 1) * step + b % kBlocks * sizeof scales, scales);

      uint8_t* low = slab + b % kBlocks / 2 * step + b % kBlocks % 2 * kSpan;
      if constexpr (S::kNested) {
        for (int quarter = 0; quarter < 4; ++quarter, low += step) {
          const U32 x = load<U32>(block.groups + 16 * quarter);
          const U32 shifts = as<U32>(
              _mm512_mask_set1_epi16(_mm512_set1_epi16(static_cast<int16_t>(block.shifts[2 * quarter])),
                                     0xFFFF0000, static_cast<int16_t>(block.shifts[2 * quarter + 1])));
          const U32 even = as<U32>(as<U16>(even_bytes(x)) << as<U16>(shifts)),
                    odd = as<U32>(as<U16>(odd_bytes(x)) << as<U16>(shifts));
          store(low, low_bytes(even, odd));
          store(low + 4 * step, high_bytes(even, odd));
        }
      } else {
        __builtin_memcpy(low, block.groups, kSpan);
      }
    }
  }

  __attribute__((noinline)) static void make_planes(Slab& slab, int blocks, uint8_t zero) {
    constexpr int kWords = S::kRun / 4;
    const U8 zeros = zero - U8{};
    for (int run = 0; run < blocks * S::kRuns; ++run) {
      const UnpackedBlock<S>& w = slab.blocks[run / S::kRuns];
      LLAMACORE_UNROLL
      for (int i = 0; i < kSlabPanels * kWords; ++i) {
        const int p = i / kWords, g = run * kWords + i % kWords, own = run % S::kRuns * kWords + i % kWords;
        const U32 codes = as<U32>(as<U8>(w.codes(own, p)) - zeros);
        if constexpr (S::kNested) {
          const U16 scale = as<U16>((w.run_scale(run, p) & 0xFFFF) | w.run_scale(run, p) << 16);
          const U32 even = as<U32>(as<U16>(even_bytes(codes)) * scale),
                    odd = as<U32>(as<U16>(odd_bytes(codes)) * scale);
          slab.planes[p][0][g] = low_bytes(even, odd), slab.planes[p][1][g] = high_bytes(even, odd);
        } else {
          slab.planes[p][0][g] = codes;
        }
      }
    }
  }

  // One panel by one tile of tokens.
  struct Unit {
    Totals* out;
    const uint8_t* input;
    int panel, tokens;
  };

  // Part I of the dot products.
  template <int I>
  LLAMACORE_INLINE static void multiply_part(Sums& sums, const Slab& slab, const Unit& unit, size_t step) {
    const auto& w = slab.planes[unit.panel];
    if constexpr (S::kNested) {
      if (I == 0) zero_tmm<0>(), zero_tmm<1>(), zero_tmm<2>();
      load_tmm<4>(unit.input + I * step);
      load_tmm<6>(&w[0][16 * I]);
      LLAMACORE_TILE_DOTS(uu, 0, 4, 6);
      load_tmm<7>(&w[1][16 * I]);
      LLAMACORE_TILE_DOTS(us, 1, 4, 7);
      load_tmm<5>(unit.input + (4 + I) * step);
      LLAMACORE_TILE_DOTS(su, 1, 5, 6);
      LLAMACORE_TILE_DOTS(ss, 2, 5, 7);
      if (I == 3) store_tmm<0>(sums[0][0]), store_tmm<1>(sums[0][1]), store_tmm<2>(sums[0][2]);
    } else {
      zero_tmm<I % 4>();
      load_tmm<4 + I % 2>(unit.input + I / 2 * step + I % 2 * kSpan);
      load_tmm<6 + I % 2>(&w[0][8 * I]);
      LLAMACORE_TILE_DOTS(ss, I % 4, 4 + I % 2, 6 + I % 2);
      // A block's sums are stored one block late, when they are ready.
      if constexpr (I > 0) store_tmm<(I - 1) % 4>(sums[I - 1][0]);
      if constexpr (I == kBlocks - 1) store_tmm<I % 4>(sums[I][0]);
    }
  }

  LLAMACORE_INLINE static void finish(const Sums& sums, const Slab& slab, const Unit& unit, size_t step,
                                      int blocks, int token) {
    const auto* x = reinterpret_cast<const Scales*>(unit.input + (kLines - 1) * step + token * kLine);
    F32 total = unit.out[token][0];
    LLAMACORE_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      if (b >= blocks) break;
      U32 dot = sums[b][0][token];
      for (int i = 1; i < kSums; ++i) dot += sums[b][i][token] << 8 * i;
      total = T::add_block(total, dot, slab.blocks[b], unit.panel, x[b]);
    }
    unit.out[token][0] = total;
  }

  // The vector units finish one unit while the tiles work on the next.
  template <int I = 0>
  LLAMACORE_INLINE static void overlap(Sums& sums, const Unit& unit, const Sums& last_sums, const Unit& last,
                                       const Slab& slab, size_t step, int blocks) {
    constexpr int kParts = S::kNested ? 4 : kBlocks, kShare = kTileRows / kParts;
    multiply_part<I>(sums, slab, unit, step);
    LLAMACORE_UNROLL
    for (int token = I * kShare; token < (I + 1) * kShare; ++token) {
      if (token < last.tokens) finish(last_sums, slab, last, step, blocks, token);
    }
    if constexpr (I + 1 < kParts) overlap<I + 1>(sums, unit, last_sums, last, slab, step, blocks);
  }

  // In a short slab, the tiles also multiply what lies in the missing blocks' place.
  __attribute__((noinline)) static void add_slab(Totals* out, const Slab& slab, const uint8_t* input,
                                                 int blocks, int panels, int tokens,
                                                 Prefetcher (&next_slabs)[kSlabPanels]) {
    const size_t step = static_cast<size_t>(tokens) * kLine;
    Sums sums[2];
    Unit last{};
    int turn = 0;
    for (int t = 0; t < tokens; t += kTileRows) {
      for (int p = 0; p < panels; ++p, turn ^= 1) {
        next_slabs[p].advance();
        const Unit unit{out + p * tokens + t, input + t * kLine, p, lesser(kTileRows, tokens - t)};
        if (blocks == kBlocks && last.tokens == kTileRows) {
          overlap(sums[turn], unit, sums[turn ^ 1], {last.out, last.input, last.panel, kTileRows}, slab, step,
                  kBlocks);
        } else {
          overlap(sums[turn], unit, sums[turn ^ 1], last, slab, step, blocks);
        }
        last = unit;
      }
    }
    for (int token = 0; token < last.tokens; ++token) finish(sums[turn ^ 1], slab, last, step, blocks, token);
  }
};

template <class L>
struct AmxMatmul : QuantMatmul<L> {};

template <class L>
  requires((L::kColumns == kSpan && !ShapeOf<L>::kWide) || ShapeOf<L>::kNested)
struct AmxMatmul<L> {
  using Vectors = QuantMatmul<L>;
  using A = AmxTiles<ShapeOf<L>>;
  static constexpr int kPromptPanels =
      kMostPanels;  // so that a slab of the input stays in the cache for them

  static size_t input_bytes(int cols) { return greater(Vectors::input_bytes(cols), A::input_bytes(cols)); }
  static void prepare(uint8_t* input, int token, int tokens, const float* row, int cols) {
    (tokens <= kFewTokens ? Vectors::prepare : A::prepare)(input, token, tokens, row, cols);
  }

  static void multiply(float* result, const Panels& panels, const uint8_t* input, int tokens, int cols) {
    if (tokens <= kFewTokens) return Vectors::multiply(result, panels, input, tokens, cols);
    auto* out = reinterpret_cast<Totals*>(result);
    if (panels.column == 0) __builtin_memset(result, 0, sizeof(Totals) * panels.count * tokens);
    const TileShapes shapes(ShapeOf<L>::kNested ? kLine : kSpan);
    typename A::Slab slab;
    input += tokens * A::input_bytes(panels.column);
    const int all = cols / L::kColumns;
    const size_t slab_bytes = A::kLines * kLine * tokens, tiles = (tokens + kTileRows - 1) / kTileRows;
    for (int first = 0; first < all; first += A::kBlocks, input += slab_bytes) {
      const int blocks = lesser(all - first, A::kBlocks);
      for (int p = 0; p < panels.count; p += kSlabPanels) {
        Prefetcher next_slabs[kSlabPanels];
        for (int i = 0; i < kSlabPanels; ++i)
          next_slabs[i] = Vectors::unpack_panel(slab.blocks, i, panels, p + i, first, blocks, tiles);
        A::make_planes(slab, blocks, L::kZero);
        A::add_slab(out + p * tokens, slab, input, blocks, lesser(kSlabPanels, panels.count - p), tokens,
                    next_slabs);
      }
    }
  }
};

}  // namespace
}  // namespace llamacore
