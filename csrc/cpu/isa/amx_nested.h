// AMX for the formats with blocks of 256 weights. The runs' scales go into the weights, and the spans' steps
// into the inputs. Both are then int16, and four products of their planes of low and high bytes sum a whole
// block.
#pragma once

#include "cpu/isa/amx_slab.h"

namespace llamacore {
namespace {

// From int16 for columns 0 and 2 and for columns 1 and 3, the four columns' low and high bytes.
LLAMACORE_INLINE Pair planes_of(U32 even, U32 odd) {
  constexpr __mmask64 kOdd = 0xAAAAAAAAAAAAAAAA;
  const __m512i swap = _mm512_set4_epi32(0x0E0F0C0D, 0x0A0B0809, 0x06070405, 0x02030001);
  return {as<U32>(_mm512_mask_shuffle_epi8(raw(even), kOdd, raw(odd), swap)),
          as<U32>(_mm512_mask_shuffle_epi8(raw(odd), ~kOdd, raw(even), swap))};
}

template <class S>
struct AmxNested {
  using Input = TileInput<S, 8>;  // the lines are [plane][quarter]
  static constexpr int kBlocks = 1, kInputBytes = kLine, kTokens = 16, kTurns = 2 * kSlabPanels;

  struct Slab {
    UnpackedBlock<S> blocks[kBlocks];
    U32 planes[kSlabPanels][2][S::kGroups];
  };
  using Sums = U32[3][kTokens];  // by their power of 256

  LLAMACORE_INLINE static void put(Input& x, size_t /*b*/, const InputBlock<S>& block) {
    constexpr I32 kSecondSpan{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    for (size_t quarter = 0; quarter < 4; ++quarter) {
      const U32 codes = load<U32>(block.groups + 16 * quarter);
      const U32 shift =
          kSecondSpan == 0 ? splat(block.shifts[2 * quarter]) : splat(block.shifts[2 * quarter + 1]);
      const U16 shifts = as<U16>(shift | shift << 16);
      const Pair planes = planes_of(as<U32>(as<U16>(even_bytes(codes)) << shifts),
                                    as<U32>(as<U16>(odd_bytes(codes)) << shifts));
      x.lines[quarter] = planes.low, x.lines[4 + quarter] = planes.high;
    }
  }

  // Every format's scales fit a signed byte.
  __attribute__((noinline)) static void make_ready(Slab& slab, int /*blocks*/, uint8_t zero) {
    const UnpackedBlock<S>& w = slab.blocks[0];
    const auto times = [](U32 codes, U32 scales) {
      return as<U16>(_mm512_maddubs_epi16(raw(codes), raw(scales)));
    };
    for (int run = 0; run < S::kRuns; ++run) {
      LLAMACORE_UNROLL
      for (int p = 0; p < kSlabPanels; ++p) {
        const U32 even = byte_pair(w.run_scale(run, p), 0, 0), odd = even << 8;
        const U16 start = S::kSeeded ? times(splat(uint32_t{zero} * 0x00010001), even) : U16{};
        LLAMACORE_UNROLL
        for (int i = 0; i < S::kRunGroups; ++i) {
          const int g = run * S::kRunGroups + i;
          const Pair planes = planes_of(as<U32>(times(w.codes(g, p), even) - start),
                                        as<U32>(times(w.codes(g, p), odd) - start));
          slab.planes[p][0][g] = planes.low, slab.planes[p][1][g] = planes.high;
        }
      }
    }
  }

  LLAMACORE_INLINE static void multiply(const Slab& slab, int panel, const Input* x, size_t quarter) {
    const auto& w = *opaque(slab.planes + panel);
    stream_tmm<4>(&x->lines[quarter], sizeof *x);
    load_tmm<6>(&w[0][16 * quarter]);
    LLAMACORE_TILE_DOTS(buud, 0, 4, 6);
    load_tmm<7>(&w[1][16 * quarter]);
    LLAMACORE_TILE_DOTS(busd, 1, 4, 7);
    stream_tmm<5>(&x->lines[4 + quarter], sizeof *x);
    LLAMACORE_TILE_DOTS(bsud, 1, 5, 6);
    LLAMACORE_TILE_DOTS(bssd, 2, 5, 7);
  }

  // One panel by one tile of tokens.
  struct Unit {
    Totals* out;
    const Input* x;
    int panel, tokens;

    LLAMACORE_INLINE Unit anew() const { return {opaque(out), opaque(x), panel, tokens}; }
  };

  LLAMACORE_INLINE static void finish(const Sums& sums, const Slab& slab, const Unit& unit, int t) {
    const U32 dot = sums[0][t] + (sums[1][t] << 8) + (sums[2][t] << 16);
    unit.out[t][0] =
        Tiles<S>::add_block(unit.out[t][0], dot, slab.blocks[0], unit.panel, unit.x[t].scales[0]);
  }

  // The vector units finish one unit while the tiles work on the next.
  __attribute__((noinline)) static void add_slab(const Slab& slab, SlabWork<Input>& work) {
    Sums sums[kSlabPanels];
    Unit last{};
    for (int first = 0; first < work.tokens; first += kTokens) {
      LLAMACORE_ROLLED
      for (int p = 0; p < kSlabPanels; ++p) {
        const Unit unit{work.out[p] + first, work.x + first, p, lesser(kTokens, work.tokens - first)};
        zero_tmm<0>(), zero_tmm<1>(), zero_tmm<2>();
        LLAMACORE_UNROLL
        for (int quarter = 0; quarter < 4; ++quarter) {
          multiply(slab, p, unit.x, quarter);
          if (quarter == 3) store_tmm<0>(sums[p][0]), store_tmm<1>(sums[p][1]), store_tmm<2>(sums[p][2]);
          if (quarter % 2 == 0) work.prefetch();
          const Sums& ready = *opaque(sums + 1 - p);
          const Unit before = last.anew(), now = unit.anew();
          LLAMACORE_UNROLL
          for (int t = 4 * quarter; t < 4 * quarter + 4; ++t) {
            __builtin_prefetch(now.out + t), __builtin_prefetch(now.x[t].scales);
            if (t < before.tokens) finish(ready, slab, before, t);
          }
        }
        last = unit;
      }
    }
    for (int t = 0; t < last.tokens; ++t) finish(sums[1], slab, last, t);
  }
};

}  // namespace
}  // namespace llamacore
