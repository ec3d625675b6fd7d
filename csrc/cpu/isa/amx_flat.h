// AMX for the formats with blocks of 32 weights. The tiles sum one block at a time, and the vector units
// scale it meanwhile.
//
// Q8_0's codes, and the high and low bytes of its inputs, are exact as bfloat16, and so is either byte's sum
// over a block as a float. Adding the two rounds once, just as converting the integer sum does.
#pragma once

#include "cpu/isa/amx_slab.h"

namespace llamacore {
namespace {

// From two int16 of at most 8 significant bits each.
LLAMACORE_INLINE U32 to_bfloats(U32 pair) {
  const U32 low = as<U32>(as<I32>(pair << 16) >> 16), high = as<U32>(as<I32>(pair) >> 16);
  return as<U32>(to_floats(low)) >> 16 | as<U32>(to_floats(high));
}

template <class S>
struct AmxFlat {
  // A block of the input is half a line, or two lines if it is wide.
  using Input = TileInput<S, S::kWide ? 16 : 4>;
  static constexpr int kBlocks = Input::kBlocks, kInputBytes = S::kWide ? kLine : kSpan;
  static constexpr int kTokens = 16;  // a few totals spill, which costs less than more tile instructions
  static constexpr int kTurns = kBlocks / 2;  // of prefetching, for a tile of tokens

  struct Slab {
    UnpackedBlock<S> blocks[kBlocks];
  };
  using Sums = U32[kSlabPanels][kTokens];
  using Held = F32[kTokens][kSlabPanels];

  LLAMACORE_INLINE static void put(Input& x, size_t b, const InputBlock<S>& block) {
    if constexpr (S::kWide) {
      const U32 pairs = load<U32>(block.groups);
      x.lines[2 * b] = to_bfloats(pairs & 0xFF00FF00), x.lines[2 * b + 1] = to_bfloats(pairs & 0x00FF00FF);
    } else {
      __builtin_memcpy(reinterpret_cast<uint8_t*>(x.lines) + b * kSpan, block.groups, kSpan);
    }
  }

  __attribute__((noinline)) static void make_ready(Slab& slab, int blocks, uint8_t zero) {
    for (int b = 0; b < blocks; ++b) {
      for (auto& group : slab.blocks[b].all_codes) {
        for (U32& codes : group) codes = S::kWide ? to_bfloats(codes) : as<U32>(as<U8>(codes) - zero);
      }
    }
  }

  // Even and odd blocks each have two of the tiles for sums.
  template <int Odd>
  LLAMACORE_INLINE static void multiply(const Slab& slab, const Input* x, size_t b) {
    constexpr int kSums = 2 * Odd, kInput = S::kWide ? 4 : 4 + Odd;
    const auto& w = slab.blocks[b].all_codes;
    zero_tmm<kSums>(), zero_tmm<kSums + 1>();
    stream_tmm<kInput>(reinterpret_cast<const uint8_t*>(x) + b * (sizeof x->lines / kBlocks), sizeof *x);
    load_tmm<6>(&w[0][0], sizeof w[0]);
    if constexpr (S::kWide) {
      LLAMACORE_TILE_DOTS(bf16ps, kSums, 4, 6);
      load_tmm<7>(&w[0][1], sizeof w[0]);
      LLAMACORE_TILE_DOTS(bf16ps, kSums + 1, 4, 7);
      stream_tmm<5>(&x->lines[2 * b + 1], sizeof *x);
      LLAMACORE_TILE_DOTS(bf16ps, kSums, 5, 6);
      LLAMACORE_TILE_DOTS(bf16ps, kSums + 1, 5, 7);
    } else {
      LLAMACORE_TILE_DOTS(bssd, kSums, kInput, 6);
      load_tmm<7>(&w[0][1], sizeof w[0]);
      LLAMACORE_TILE_DOTS(bssd, kSums + 1, kInput, 7);
    }
  }

  template <int Odd>
  LLAMACORE_INLINE static void save(Sums (&sums)[2]) {
    store_tmm<2 * Odd>(sums[Odd][0]), store_tmm<2 * Odd + 1>(sums[Odd][1]);
  }

  LLAMACORE_INLINE static void add_block(Held& held, const Sums& sums, const Slab& slab, const Input* x,
                                         int b) {
    const UnpackedBlock<S>& w = *opaque(slab.blocks + b);
    const auto* first = opaque(reinterpret_cast<const uint8_t*>(x->scales + b));
    LLAMACORE_UNROLL
    for (int i = 0; i < kTokens * kSlabPanels; ++i) {
      const int t = i / kSlabPanels, p = i % kSlabPanels;
      const auto& own = *reinterpret_cast<const Input::Scales*>(first + t * sizeof *x);
      held[t][p] = S::kWide ? fma(as<F32>(sums[p][t]), w.scale(p) * own.scale, held[t][p])
                            : Tiles<S>::add_block(held[t][p], sums[p][t], w, p, own);
      asm("" : "+v"(held[t][p]));
    }
  }

  // The tiles are two blocks ahead of the vectors. In a short slab, they also multiply what lies in the
  // missing blocks' place.
  __attribute__((noinline)) static void add_slab(const Slab& slab, SlabWork<Input>& work) {
    const int tokens = work.tokens, blocks = work.blocks;
    Sums sums[2];
    multiply<0>(slab, work.x, 0), multiply<1>(slab, work.x, 1), save<0>(sums);
    for (int first = 0; first < tokens; first += kTokens) {
      const int last = lesser(tokens - first, kTokens) - 1;
      const Input *x = work.x + first, *next = first + kTokens < tokens ? x + kTokens : x;
      Totals* const out[] = {opaque(work.out[0] + first), opaque(work.out[1] + first)};
      Held held;
      LLAMACORE_UNROLL
      for (int t = 0; t < kTokens; ++t)
        held[t][0] = out[0][lesser(t, last)][0], held[t][1] = out[1][lesser(t, last)][0];
      LLAMACORE_ROLLED
      for (int b = 0; b < kBlocks; b += 2) {
        work.prefetch();
        const size_t share = b / 2 * (kTokens / kTurns);  // of the next tile's scales and totals
        LLAMACORE_UNROLL
        for (size_t t = 0; t < kTokens / kTurns; ++t) {
          prefetch_at(next->scales, (share + t) * sizeof *x);
          for (const Totals* totals : out) prefetch_at(totals, (kTokens + share + t) * sizeof *totals);
        }
        const Input* ahead = b + 2 < kBlocks ? x : next;
        multiply<0>(slab, ahead, (b + 2) % kBlocks), save<1>(sums);
        if (b < blocks) add_block(held, sums[0], slab, x, b);
        multiply<1>(slab, ahead, (b + 3) % kBlocks), save<0>(sums);
        if (b + 1 < blocks) add_block(held, sums[1], slab, x, b + 1);
      }
      LLAMACORE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        if (t <= last) out[0][t][0] = held[t][0], out[1][t][0] = held[t][1];
      }
    }
  }
};

}  // namespace
}  // namespace llamacore
