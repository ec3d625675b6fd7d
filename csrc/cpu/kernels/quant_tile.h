// The arithmetic of a quantized matmul: a block of a panel times a tile of tokens.
#pragma once

#include "cpu/kernels/unpacked_block.h"

namespace llamacore {
namespace {

constexpr int kTileTokens = 8 / kPanelVectors;  // their sums take half of AVX2's registers
constexpr int kSlabGroups = 64;  // short slabs keep memory busy with few tokens, and fit the cache with many

using Totals = F32[kPanelVectors];

// Only the instruction sets that need them define these (isa/sdot.h and isa/i8mm.h).
template <int Groups, int Tokens, int Vectors>
void add_groups(U32 (&sums)[Tokens][Vectors], const auto& codes, const auto& inputs);
template <int Groups, int Tokens, int Vectors>
void sum_squares(U32 (&sums)[Tokens][Vectors], const volatile U32& start, const auto& codes,
                 const auto& inputs);

template <class S>
struct Tiles {
  static constexpr int kSlabBlocks = greater(kSlabGroups / S::kGroups, 1);
  static_assert(kPartColumns % (kSlabBlocks * S::kColumns) == 0);
  static constexpr int kSlabTokens = [] {
    if (kSlabPanels > 1) return 6;
    if (kDots == Dots::kSignedQuads) return 3;  // so that the totals, or a second set of sums, fit too
    if (S::kRuns > 1) return kTileTokens;       // each output takes two registers
    if (kManyRegisters) return 4;
    return kLanes == 8 && !kInt32Sums && !S::kSigned ? 6 : kTileTokens;
  }();

  // The input is [slab][token] of these, so that a pass over the tokens reads it in order.
  struct InputSlab {
    InputBlock<S> blocks[kSlabBlocks];
  };

  static size_t input_bytes(int cols) {
    return (cols / S::kColumns + kSlabBlocks - 1) / kSlabBlocks * sizeof(InputSlab);
  }

  __attribute__((noinline)) static void prepare(uint8_t* input, int token, int tokens, const float* row,
                                                int cols, int zero) {
    InputSlab* slabs = reinterpret_cast<InputSlab*>(input) + token;
    for (size_t b = 0; b < static_cast<size_t>(cols / S::kColumns); ++b) {
      quantize_block(slabs[b / kSlabBlocks * tokens].blocks[b % kSlabBlocks], row + b * S::kColumns, zero);
    }
  }

  // A run's scale, times the step of its inputs.
  template <class Block>
  LLAMACORE_INLINE static U32 stepped(const Block& w, int run, int v, const InputBlock<S>& x, int skipped,
                                      int part = 0) {
    if constexpr (!S::kNested) return w.run_scale(run, v);
    constexpr unsigned kSpanRuns = kSpan / S::kRun;
    const uint32_t shift = x.shifts[skipped / kSpanRuns + run / kSpanRuns];
    if constexpr (requires { requires Block::kSteps > 1; }) {
      const U32* scales = w.run_scales[run][0];
      size_t offset = shift * sizeof w.run_scales[run][0];
      // Or the compiler works out each vector's address anew, and spills a scale to keep it for the next
      // part.
      asm("" : "+r"(offset) : "X"(part));
      return load<U32>(reinterpret_cast<const uint8_t*>(scales + v) + offset);
    }
    return shifted<S>(w.run_scale(run, v), shift);
  }

  template <int Parts, int Tokens, int Vectors, class Block>
  LLAMACORE_INLINE static void add_each_group(U32 (&sums)[Tokens][Vectors], const Block& w,
                                              const InputSlab* x, int b, int run, int skipped, int part) {
    constexpr int kPartGroups = S::kRunGroups / Parts;
    LLAMACORE_UNROLL
    for (int i = 0; i < kPartGroups; ++i) {
      const int g = run * S::kRunGroups + part * kPartGroups + i;
      U32 codes[Vectors];
      LLAMACORE_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = w.codes(g, v);
      LLAMACORE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const U32 group = splat(x[t].blocks[b].groups[skipped * S::kRunGroups + g]);
        LLAMACORE_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          if constexpr (S::kSigned) {
            sums[t][v] = dot2(sums[t][v], signed_products(w.codes(g, v), group),
                              stepped(w, run, v, x[t].blocks[b], skipped));
          } else {
            sums[t][v] = S::kWide ? dot2(sums[t][v], codes[v], group) : dot4(sums[t][v], codes[v], group);
          }
        }
      }
    }
  }

  // dots += run_scale * (codes - kZero) . x, over one run of block b. `w` starts `skipped` runs into it.
  // `Mild` inputs (input.h) give the same integers in fewer steps.
  template <bool Mild = false, int Part = 0, int Tokens, int Vectors, class Block>
    requires(!Ready<Block>)
  LLAMACORE_INLINE static void add_run(U32 (&dots)[Tokens][Vectors], const Block& w, const InputSlab* x,
                                       int b, int run, int skipped = 0) {
    constexpr int kParts = Mild ? 1 : S::kRunParts;
    U32 sums[Tokens][Vectors];
    LLAMACORE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const uint32_t* seeds = x[t].blocks[b].seeds;
      if constexpr (Mild) seeds = x[t].blocks[b].mild.seeds;
      LLAMACORE_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[t][v] = S::kSigned   ? dots[t][v]
                     : S::kSeeded ? splat(seeds[(skipped + run) * kParts + Part])
                                  : U32{};
    }
    if constexpr (kSignedDots) {
      const auto codes = [&](int g, int v)
                             __attribute__((always_inline)) { return w.codes(run * S::kRunGroups + g, v); };
      const auto inputs = [&](int t) { return x[t].blocks[b].groups + (skipped + run) * S::kRunGroups; };
      add_groups<S::kRunGroups>(sums, codes, inputs);
    } else {
      add_each_group<kParts>(sums, w, x, b, run, skipped, Part);
    }
    LLAMACORE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      LLAMACORE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const U32 run_scale = stepped(w, run, v, x[t].blocks[b], skipped, Part);
        if constexpr (kInt32Sums && !S::kShortSums && !Mild) {
          dots[t][v] += sums[t][v] * run_scale;
        } else {
          dots[t][v] = S::kWide || S::kSigned ? sums[t][v] : dot2(dots[t][v], sums[t][v], run_scale);
        }
      }
    }
    if constexpr (Part + 1 < kParts) add_run<Mild, Part + 1>(dots, w, x, b, run, skipped);
  }

  // The same from a ready block. A lone run's sums start from the bits of a large float, which spares
  // converting them.
  static constexpr uint32_t kStart = S::kRuns == 1 ? __builtin_bit_cast(uint32_t, kLargeFloat) : 0;
  template <bool /*Mild*/, int Tokens, int Vectors, Ready Block>
  LLAMACORE_INLINE static void add_run(U32 (&dots)[Tokens][Vectors], const Block& w, const InputSlab* x,
                                       int b, int run) {
    static const volatile U32 start{kStart, kStart, kStart, kStart};
    U32 sums[Tokens][Vectors];
    const auto codes = [&](int g, int v) { return w.codes(run * S::kRunGroups + g, v); };
    const auto inputs = [&](int t) { return x[t].blocks[b].groups + run * S::kRunGroups; };
    if constexpr (Block::kSquares) {
      sum_squares<S::kRunGroups>(sums, start, codes, inputs);
    } else {
      LLAMACORE_UNROLL
      for (int i = 0; i < Tokens * Vectors; ++i) sums[i / Vectors][i % Vectors] = start;
      add_groups<S::kRunGroups>(sums, codes, inputs);
    }
    LLAMACORE_UNROLL
    for (int i = 0; i < Tokens * Vectors; ++i) {
      const int t = i / Vectors, v = i % Vectors;
      dots[t][v] += S::kNested ? sums[t][v] * stepped(w, run, v, x[t].blocks[b], 0) : sums[t][v];
    }
  }

  // Scales a block's integer dot product, and adds it and the minimums to `total`.
  template <class Block, class Input>
  LLAMACORE_INLINE static F32 add_block(F32 total, U32 dot, const Block& w, int v, const Input& x) {
    const F32 whole = to_floats(dot);
    if constexpr (S::kMinimum == Minimum::kSub) {
      U32 mins{};
      LLAMACORE_UNROLL
      for (int pair = 0; pair < S::kMinPairs; ++pair)
        mins = dot2(mins, w.sub_mins(pair, v), splat(x.sums[pair]));
      return fma(fma(whole, w.scale(v), -(to_floats(mins) * w.min(v))), splat(x.scale), total);
    }
    if constexpr (S::kMinimum == Minimum::kBlock) total = fma(w.min(v), splat(as<float>(x.sums[0])), total);
    if constexpr (Ready<Block> && kStart != 0) {
      // This rounds once, as the product below does.
      const F32 offset = static_cast<const volatile F32&>(w.offsets[v]);  // a load is cheaper than a move
      return fma(fma(as<F32>(dot), w.scale(v), offset), splat(x.scale), total);
    }
    if constexpr (kSignedDots && kStart != 0) return fma(whole * w.scale(v), splat(x.scale), total);
    return fma(whole, w.scale(v) * x.scale, total);
  }

  // The totals of a further panel lie `tokens` on.
  template <int Tokens, int Vectors, class Block>
  LLAMACORE_INLINE static void add_blocks(Totals* out, const U32 (&dots)[Tokens][Vectors], const Block& w,
                                          const InputSlab* x, int b, int tokens = Tokens) {
    LLAMACORE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      LLAMACORE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        F32& total = out[v / kPanelVectors * tokens + t][v % kPanelVectors];
        total = add_block(total, dots[t][v], w, v, x[t].blocks[b]);
      }
    }
  }

  // The same from a ready block with minimums. Their sum is exact in floats, which take fewer instructions.
  template <int Tokens, int Vectors, Ready Block>
    requires(S::kMinimum == Minimum::kSub)
  LLAMACORE_INLINE static void add_blocks(Totals* out, const U32 (&dots)[Tokens][Vectors], const Block& w,
                                          const InputSlab* x, int b, int /*tokens*/) {
    F32 mins[Tokens][Vectors];
    LLAMACORE_UNROLL
    for (int sub = 0; sub < 2 * S::kMinPairs; ++sub) {
      LLAMACORE_UNROLL
      for (int i = 0; i < Tokens * Vectors; ++i) {
        const int t = i % Tokens, v = i / Tokens;
        const F32 min = w.float_sub_mins[sub][v];
        const F32 sum = splat(as<float>(x[t].blocks[b].sums[S::kMinPairs + sub]));
        mins[t][v] = sub == 0 ? min * sum : fma(min, sum, mins[t][v]);
      }
    }
    LLAMACORE_UNROLL
    for (int i = 0; i < Tokens * Vectors; ++i) {
      const int t = i % Tokens, v = i / Tokens;
      const F32 sum = fma(to_floats(dots[t][v]), w.scale(v), mins[t][v] * w.min(v));
      out[t][v] = fma(sum, splat(x[t].blocks[b].scale), out[t][v]);
    }
  }

  // A tile reads its tokens side by side, which the processor does not foresee. So each run asks for a share
  // of the next tile's.
  template <int Tokens>
  LLAMACORE_INLINE static void prefetch_next(const InputSlab* x, size_t run) {
    constexpr size_t kShare = Tokens * sizeof(InputBlock<S>) / S::kRuns;
    LLAMACORE_UNROLL
    for (size_t at = 0; at < kShare; at += 64) prefetch_at(x + Tokens, run * kShare + at);
  }

  template <int Tokens, bool Mild = false>
  __attribute__((noinline)) static void tile(Totals* __restrict out, const UnpackedBlock<S>* w,
                                             const InputSlab* x, int blocks, int tokens) {
    constexpr bool kHolds = kDots == Dots::kSignedQuads && S::kRuns == 1;  // the totals, in registers
    constexpr int kHeld = kHolds ? Tokens * kPanelVectors : 0;
    Totals held[Tokens];
    LLAMACORE_UNROLL
    for (int i = 0; i < kHeld; ++i)
      held[i / kPanelVectors][i % kPanelVectors] = out[i / kPanelVectors][i % kPanelVectors];
    for (int b = 0; b < blocks; ++b) {
      U32 dots[Tokens][kSlabVectors] = {};
      LLAMACORE_ROLLED
      for (int run = 0; run < S::kRuns; ++run) {
        prefetch_next<Tokens>(x, b * S::kRuns + run);
        add_run<Mild>(dots, w[b], x, b, run);
      }
      // Or the compiler copies the totals to the stack and back.
      if constexpr (!kManyRegisters) asm volatile("" : "+r"(out));
      add_blocks(kHolds ? held : out, dots, w[b], x, b, tokens);
    }
    LLAMACORE_UNROLL
    for (int i = 0; i < kHeld; ++i)
      out[i / kPanelVectors][i % kPanelVectors] = held[i / kPanelVectors][i % kPanelVectors];
  }

  LLAMACORE_INLINE static bool are_mild(const InputSlab* x) {
    static_assert(kSlabBlocks == 1);
    uint32_t all = 1;
    for (int t = 0; t < kSlabTokens; ++t) all &= x[t].blocks[0].mild.holds;
    return all != 0;
  }

  // Adds a slab's products with every token to `out`.
  __attribute__((noinline)) static void add_slab(Totals* out, const UnpackedBlock<S>* w, const InputSlab* x,
                                                 int blocks, int tokens,
                                                 Prefetcher (&next_slabs)[kSlabPanels]) {
    for (int t = 0; t < tokens; t += kSlabTokens) {
      for (Prefetcher& next : next_slabs) next.advance();
      if constexpr (S::kReach > 0) {
        if (tokens - t >= kSlabTokens && are_mild(x + t)) {
          tile<kSlabTokens, true>(out + t, w, x + t, blocks, tokens);
          continue;
        }
      }
      with_count<kSlabTokens>(tokens - t, [&](auto n) { tile<n.kValue>(out + t, w, x + t, blocks, tokens); });
    }
  }
};

}  // namespace
}  // namespace llamacore
