// Prompts on AMX. Its dot products are exact, and the floats take the steps of quant_tile.h, so every bit is
// that of the VNNI kernels.
//
// An instruction multiplies up to 16 tokens by a panel's 16 rows, whose layout it takes as it is.
#pragma once

#include "cpu/isa/amx_flat.h"
#include "cpu/isa/amx_nested.h"

namespace llamacore {
namespace {

// With fewer tokens, making the weights ready for the tiles costs more than they save.
constexpr int kFewestTileTokens = 32;

template <class A, class S>
__attribute__((noinline)) void prepare_for_tiles(uint8_t* input, int token, int tokens, const float* row,
                                                 int cols) {
  auto* slabs = reinterpret_cast<A::Input*>(input) + token;
  for (size_t b = 0; b < static_cast<size_t>(cols / S::kColumns); ++b) {
    InputBlock<S> block{};
    quantize_block(block, row + b * S::kColumns, 0);
    auto& x = slabs[b / A::kBlocks * tokens];
    auto& scales = x.scales[b % A::kBlocks];
    A::put(x, b % A::kBlocks, block);
    __builtin_memcpy(scales.sums, block.sums, sizeof scales.sums);
    scales.scale = block.scale;
  }
}

template <class L, class A>
struct TileMatmul {
  using Vectors = QuantMatmul<L>;
  using Input = A::Input;
  static constexpr int kPromptPanels = kMostPanels;  // they share each read of the input

  // With a slab to spare, for the tiles that read past the last token.
  static size_t input_bytes(int cols) {
    const size_t slabs = (cols + kSlabColumns - 1) / kSlabColumns + 1;
    return greater(Vectors::input_bytes(cols), slabs * sizeof(Input));
  }

  static void prepare(uint8_t* input, int token, int tokens, const float* row, int cols) {
    if (tokens < kFewestTileTokens) return Vectors::prepare(input, token, tokens, row, cols);
    prepare_for_tiles<A, ShapeOf<L>>(input, token, tokens, row, cols);
  }

  static void multiply(float* result, const Panels& panels, const uint8_t* input, int tokens, int cols) {
    if (tokens < kFewestTileTokens) return Vectors::multiply(result, panels, input, tokens, cols);
    auto* out = reinterpret_cast<Totals*>(result);
    if (panels.column == 0) __builtin_memset(result, 0, sizeof(Totals) * panels.count * tokens);
    const TileShapes shapes(A::kTokens, A::kInputBytes);
    const int all = cols / L::kColumns, pairs = (panels.count + 1) / kSlabPanels;
    const size_t turns = (tokens + A::kTokens - 1) / A::kTokens * A::kTurns,
                 slab_bytes = tokens * sizeof(Input);
    typename A::Slab slab;
    SlabWork<Input> work{};
    work.x = reinterpret_cast<const Input*>(input + panels.column / kSlabColumns * slab_bytes);
    work.tokens = tokens;
    for (int first = 0; first < all; first += A::kBlocks, work.x += tokens) {
      work.blocks = lesser(all - first, A::kBlocks);
      work.next_input = {work.x, slab_bytes, pairs * turns, slab_bytes};
      for (int p = 0; p < panels.count; p += kSlabPanels) {
        for (int i = 0; i < kSlabPanels; ++i) {
          work.out[i] = out + (p + i) * tokens;
          work.next_weights[i] =
              Vectors::unpack_panel(slab.blocks, i, panels, p + i, first, work.blocks, turns);
        }
        A::make_ready(slab, work.blocks, L::kZero);
        A::add_slab(slab, work);
      }
    }
  }
};

template <class L>
struct AmxMatmul : QuantMatmul<L> {};
template <class L>
  requires(L::kColumns == Flat::kColumns)
struct AmxMatmul<L> : TileMatmul<L, AmxFlat<ShapeOf<L>>> {};
template <class L>
  requires(L::kColumns == Nested::kColumns)
struct AmxMatmul<L> : TileMatmul<L, AmxNested<ShapeOf<L>>> {};

}  // namespace
}  // namespace llamacore
