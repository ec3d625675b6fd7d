// The arithmetic of a quantized matmul: a block of a panel times a tile of tokens.
#pragma once

#include "cpu/kernels/input.h"

namespace llamacore {
namespace {

constexpr int kTileTokens = 8 / kPanelVectors;  // their sums take half of AVX2's registers
constexpr int kSlabGroups = 64;  // short slabs keep memory busy with few tokens, and fit the cache with many

// Each input that a slab's tile loads serves at least two vectors, or loads would set the pace.
constexpr int kSlabVectors = greater(kPanelVectors, 2), kSlabPanels = kSlabVectors / kPanelVectors;

constexpr float kLargeFloat = 0x1.8p23F;  // an integer may be added to its bits

using Totals = F32[kPanelVectors];

// Only the instruction sets that need them define these (isa/sdot.h and isa/i8mm.h).
template <int Groups, int Tokens, int Vectors>
void add_groups(U32 (&sums)[Tokens][Vectors], const auto& codes, const auto& inputs);
template <int Groups, int Tokens, int Vectors>
void sum_squares(U32 (&sums)[Tokens][Vectors], const volatile U32& start, const auto& codes,
                 const auto& inputs);

template <class S>
LLAMACORE_INLINE U32 shifted(U32 factor, uint32_t shift) {
  if constexpr (S::kShortSums) return factor << splat(shift) & 0xFFFF;
  return kInt32Sums ? factor << splat(shift) : as<U32>(as<U16>(factor) << shift);
}

template <class S>
struct UnpackedBlock {
  // ARM's cores have loads to spare, and arithmetic is scarce. So there the codes have lost their zero point.
  static constexpr bool kReady = kSignedDots, kSquares = kDots == Dots::kSquares;
  // A run's scale is at hand for each step of the inputs.
  static constexpr int kSteps = S::kNested ? kMostShift + 1 : 1;
  U32 all_codes[S::kGroups][kSlabVectors];
  U32 run_scales[S::kNested ? S::kRuns : 1][kSteps][kSlabVectors];
  U32 all_sub_mins[greater(S::kMinPairs, 1)][kSlabVectors];
  F32 scales[kSlabVectors], mins[kSlabVectors];
  F32 offsets[kReady ? kSlabVectors : 1];  // which take kLargeFloat out of a scaled sum

  LLAMACORE_INLINE void set_run_scale(int run, int v, U32 scale) {
    LLAMACORE_UNROLL
    for (int shift = 0; shift < kSteps; ++shift) run_scales[run][shift][v] = shifted<S>(scale, shift);
  }

  __attribute__((noinline)) void make_ready(uint8_t zero) {
    for (int v = 0; v < kSlabVectors; ++v) {
      for (auto& group : all_codes) group[v] = as<U32>(as<U8>(group[v]) - zero);
      if constexpr (kReady) offsets[v] = scales[v] * -kLargeFloat;
      if constexpr (kReady && S::kMinimum == Minimum::kSub) {
        for (auto& pair : all_sub_mins) pair[v] = apart(pair[v]);
      }
    }
    if constexpr (kSquares) to_squares(all_codes);
  }

  LLAMACORE_INLINE U32 codes(int g, int v) const { return all_codes[g][v]; }
  LLAMACORE_INLINE U32 run_scale(int run, int v) const {
    return S::kNested ? run_scales[run][0][v] : splat(kUnitFactor);
  }
  LLAMACORE_INLINE U32 sub_mins(int pair, int v) const { return all_sub_mins[pair][v]; }
  LLAMACORE_INLINE F32 scale(int v) const { return scales[v]; }
  LLAMACORE_INLINE F32 min(int v) const { return mins[v]; }
};

template <class Block>
concept Ready = Block::kReady;

template <class S>
struct Tiles {
  static constexpr int kSlabBlocks = greater(kSlabGroups / S::kGroups, 1);
  static_assert(kPartColumns % (kSlabBlocks * S::kColumns) == 0);
  static constexpr int kSlabTokens = [] {
    if (kSlabPanels > 1) return 6;
    if (S::kRuns > 1) return kTileTokens;                            // each output takes two registers
    if (kManyRegisters) return kDots == Dots::kSignedQuads ? 3 : 4;  // with three, the totals fit too
    return kLanes == 8 && !kInt32Sums && !S::kWide && !S::kSigned ? 6 : kTileTokens;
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

  template <int Tokens, int Vectors, class Block>
  LLAMACORE_INLINE static void add_each_group(U32 (&sums)[Tokens][Vectors], const Block& w,
                                              const InputSlab* x, int b, int run, int skipped, int part) {
    constexpr int kPartGroups = S::kRunGroups / S::kRunParts;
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
  template <int Part = 0, int Tokens, int Vectors, class Block>
    requires(!Ready<Block>)
  LLAMACORE_INLINE static void add_run(U32 (&dots)[Tokens][Vectors], const Block& w, const InputSlab* x,
                                       int b, int run, int skipped = 0) {
    U32 sums[Tokens][Vectors];
    LLAMACORE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      LLAMACORE_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[t][v] = S::kSigned   ? dots[t][v]
                     : S::kSeeded ? splat(x[t].blocks[b].seeds[(skipped + run) * S::kRunParts + Part])
                                  : U32{};
    }
    if constexpr (kSignedDots) {
      const auto codes = [&](int g, int v)
                             __attribute__((always_inline)) { return w.codes(run * S::kRunGroups + g, v); };
      const auto inputs = [&](int t) { return x[t].blocks[b].groups + (skipped + run) * S::kRunGroups; };
      add_groups<S::kRunGroups>(sums, codes, inputs);
    } else {
      add_each_group(sums, w, x, b, run, skipped, Part);
    }
    LLAMACORE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      LLAMACORE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const U32 run_scale = stepped(w, run, v, x[t].blocks[b], skipped, Part);
        if constexpr (kInt32Sums && !S::kShortSums) {
          dots[t][v] += sums[t][v] * run_scale;
        } else {
          dots[t][v] = S::kWide || S::kSigned ? sums[t][v] : dot2(dots[t][v], sums[t][v], run_scale);
        }
      }
    }
    if constexpr (Part + 1 < S::kRunParts) add_run<Part + 1>(dots, w, x, b, run, skipped);
  }

  // The same from a ready block. A lone run's sums start from the bits of a large float, which spares
  // converting them.
  static constexpr uint32_t kStart = S::kRuns == 1 ? __builtin_bit_cast(uint32_t, kLargeFloat) : 0;
  template <int Tokens, int Vectors, Ready Block>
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
      for (int pair = 0; pair < S::kMinPairs; ++pair) {
        if constexpr (Ready<Block>) {
          mins = dot2_apart(mins, w.sub_mins(pair, v), x.sums[pair]);
        } else {
          mins = dot2(mins, w.sub_mins(pair, v), splat(x.sums[pair]));
        }
      }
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

  template <int Tokens>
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
      for (int run = 0; run < S::kRuns; ++run) add_run(dots, w[b], x, b, run);
      add_blocks(kHolds ? held : out, dots, w[b], x, b, tokens);
    }
    LLAMACORE_UNROLL
    for (int i = 0; i < kHeld; ++i)
      out[i / kPanelVectors][i % kPanelVectors] = held[i / kPanelVectors][i % kPanelVectors];
  }

  // Adds a slab's products with every token to `out`.
  __attribute__((noinline)) static void add_slab(Totals* out, const UnpackedBlock<S>* w, const InputSlab* x,
                                                 int blocks, int tokens,
                                                 Prefetcher (&next_slabs)[kSlabPanels]) {
    for (int t = 0; t < tokens; t += kSlabTokens) {
      for (Prefetcher& next : next_slabs) next.advance();
      with_count<kSlabTokens>(tokens - t, [&](auto n) { tile<n.kValue>(out + t, w, x + t, blocks, tokens); });
    }
  }
};

}  // namespace
}  // namespace llamacore
