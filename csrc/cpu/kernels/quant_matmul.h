// A panel of quantized weights times quantized tokens.
//
// One tile of tokens reads the packed blocks directly. More go through the panel in slabs: each is unpacked
// once into the first-level cache and used for every token. Both take the same steps in the same order for an
// output.
#pragma once

#include "cpu/kernels/quant_tile.h"
#include "cpu/kernels/stepped_layouts.h"

namespace llamacore {
namespace {

template <class L>
concept InSteps = __is_base_of(Stepped, L);

template <class L>
struct PackedBlock {
  using S = ShapeOf<L>;
  static constexpr int kBytes = kPanelRows * L::kBytes;
  uint8_t bytes[kBytes];

  LLAMACORE_INLINE Lanes<L::kType> lanes(int v) const { return {bytes, v}; }
  LLAMACORE_INLINE U32 codes(int g, int v) const { return L::codes(lanes(v), g); }
  LLAMACORE_INLINE U32 run_scale(int run, int v) const { return L::run_scale(lanes(v), run); }
  LLAMACORE_INLINE U32 sub_mins(int pair, int v) const { return L::sub_mins(lanes(v), pair); }
  LLAMACORE_INLINE F32 scale(int v) const { return L::scale(lanes(v)); }
  LLAMACORE_INLINE F32 min(int v) const { return L::min(lanes(v)); }

  // Asks for a run's share of the memory ahead. Spread out like this, the requests never queue up.
  LLAMACORE_INLINE void prefetch(int run, size_t ahead) const {
    constexpr int kLines = (kBytes + 63) / 64;
    const int first = kLines * run / S::kRuns, end = kLines * (run + 1) / S::kRuns;
    LLAMACORE_UNROLL
    for (int line = first; line < end; ++line) prefetch_at(bytes, ahead + 64 * line);
  }

  // A step reads from all over its block, so it asks at least a whole block ahead.
  LLAMACORE_INLINE void prefetch_step(int s, size_t ahead) const {
    constexpr int kShare = kBytes / (S::kColumns / Step::kColumns);
    LLAMACORE_UNROLL
    for (int at = 0; at < kShare; at += 64)
      prefetch_at(bytes, greater<size_t>(kBytes, ahead) + kShare * s + at);
  }
};

// A step, as a block of one vector.
template <class S>
struct StepBlock {
  static constexpr int kRuns = Step::kColumns / S::kRun;
  Step step;

  LLAMACORE_INLINE U32 codes(int g, int /*v*/) const { return step.groups[g]; }
  LLAMACORE_INLINE U32 run_scale(int run, int /*v*/) const { return step.scales[2 * run / kRuns]; }
};

template <class L>
struct QuantMatmul {
  using S = ShapeOf<L>;
  using T = Tiles<S>;
  using InputSlab = T::InputSlab;
  static constexpr int kSlabBlocks = T::kSlabBlocks, kSteps = S::kColumns / Step::kColumns;
  static constexpr int kPromptPanels = kStreams;
  // Each further count of tokens adds to the build time, so the older instructions stop at four.
  static constexpr int kMostDirect = kInt32Sums ? kTileTokens : lesser(kTileTokens, 4);
  static constexpr int kDirectTokens = requires { requires L::kSlow; } ? 1 : kMostDirect;

  static size_t input_bytes(int cols) { return T::input_bytes(cols); }
  static void prepare(uint8_t* input, int token, int tokens, const float* row, int cols) {
    T::prepare(input, token, tokens, row, cols, L::kZero);
  }

  LLAMACORE_INLINE static void unpack(UnpackedBlock<S>& out, int first, const PackedBlock<L>& w)
    requires(!InSteps<L>)
  {
    for (int v = 0; v < kPanelVectors; ++v) {
      LLAMACORE_UNROLL
      for (int g = 0; g < S::kGroups; ++g) out.all_codes[g][first + v] = w.codes(g, v);
      if constexpr (S::kNested) {
        LLAMACORE_UNROLL
        for (int run = 0; run < S::kRuns; ++run) out.set_run_scale(run, first + v, w.run_scale(run, v));
      }
      if constexpr (S::kMinimum == Minimum::kSub) {
        LLAMACORE_UNROLL
        for (int pair = 0; pair < S::kMinPairs; ++pair)
          out.all_sub_mins[pair][first + v] = w.sub_mins(pair, v);
      }
      out.scales[first + v] = w.scale(v);
      if constexpr (S::kMinimum != Minimum::kNone) out.mins[first + v] = w.min(v);
    }
  }

  LLAMACORE_INLINE static void unpack(UnpackedBlock<S>& out, int first, const PackedBlock<L>& w)
    requires InSteps<L>
  {
    LLAMACORE_ROLLED
    for (int v = 0; v < kPanelVectors; ++v) {
      const Steps<L> steps(w.lanes(v));
      LLAMACORE_ROLLED
      for (int s = 0; s < kSteps; ++s) {
        const StepBlock<S> part{steps[s]};
        LLAMACORE_UNROLL
        for (int g = 0; g < Step::kGroups; ++g)
          out.all_codes[s * Step::kGroups + g][first + v] = part.codes(g, 0);
        if constexpr (S::kNested) {
          LLAMACORE_UNROLL
          for (int run = 0; run < part.kRuns; ++run)
            out.set_run_scale(s * part.kRuns + run, first + v, part.run_scale(run, 0));
        }
      }
      out.scales[first + v] = w.scale(v);
    }
  }

  // Fills place i of a slab. A panel without a partner is done twice. The result asks for the next slab's
  // weights in so many shares.
  __attribute__((noinline)) static Prefetcher unpack_panel(UnpackedBlock<S>* slab, int i,
                                                           const Panels& panels, int panel, int first,
                                                           int blocks, size_t shares) {
    panel = lesser(panel, panels.count - 1);
    const auto* w = reinterpret_cast<const PackedBlock<L>*>(panels.start[panel]) + first;
    for (int b = 0; b < blocks; ++b) unpack(slab[b], i * kPanelVectors, w[b]);
    for (int b = 0; b < blocks && kSignedDots; ++b) slab[b].make_ready(L::kZero);
    const size_t bytes = blocks * sizeof *w;
    return {w, bytes, shares, greater(panels.ahead[panel], bytes)};
  }

  // The order in which a panel holds the runs' codes.
  LLAMACORE_INLINE static constexpr int run_at(int i) { return S::kRuns == 16 ? i % 8 * 2 + i / 8 : i; }

  // Memory sets the pace here, so the panels take short turns.
  template <int Tokens>
  __attribute__((noinline)) static void direct(Totals* __restrict out, const Panels& panels,
                                               const InputSlab* input, int blocks)
    requires(!InSteps<L>)
  {
    for (int i = 0; i < blocks; ++i) {
      const InputSlab* x = input + i / kSlabBlocks * Tokens;
      const int b = i % kSlabBlocks;
      U32 dots[kStreams][Tokens][kPanelVectors];
      LLAMACORE_UNROLL  // so that every shift is a constant
          for (int run = 0; run < S::kRuns; ++run) {
        LLAMACORE_ROLLED
        for (int p = 0; p < panels.count; ++p) {
          const PackedBlock<L>& w = reinterpret_cast<const PackedBlock<L>*>(panels.start[p])[i];
          w.prefetch(run, panels.ahead[p]);
          if (run == 0) {
            LLAMACORE_UNROLL
            for (int d = 0; d < Tokens * kPanelVectors; ++d)
              dots[p][d / kPanelVectors][d % kPanelVectors] = U32{};
          }
          asm volatile("" : "+r"(x));  // or the compiler copies a run's inputs to the stack for all panels
          T::add_run(dots[p], w, x, b, run_at(run));
          if (run == S::kRuns - 1) T::add_blocks(out + p * Tokens, dots[p], w, x, b);
        }
      }
    }
  }

  template <int Tokens>
  __attribute__((noinline)) static void direct(Totals* __restrict out, const Panels& panels,
                                               const InputSlab* input, int blocks)
    requires InSteps<L>
  {
    for (int i = 0; i < blocks; ++i) {
      const InputSlab* x = input + i / kSlabBlocks * Tokens;
      const int b = i % kSlabBlocks;
      LLAMACORE_ROLLED
      for (int p = 0; p < panels.count; ++p) {
        const PackedBlock<L>& w = reinterpret_cast<const PackedBlock<L>*>(panels.start[p])[i];
        LLAMACORE_ROLLED
        for (int v = 0; v < kPanelVectors; ++v) {
          U32 dots[Tokens][1] = {};
          const Steps<L> steps(w.lanes(v));
          LLAMACORE_ROLLED
          for (int s = 0; s < kSteps; ++s) {
            if (v == 0) w.prefetch_step(s, panels.ahead[p]);
            const StepBlock<S> part{steps[s]};
            LLAMACORE_UNROLL
            for (int run = 0; run < part.kRuns; ++run) T::add_run(dots, part, x, b, run, s * part.kRuns);
          }
          LLAMACORE_UNROLL
          for (int t = 0; t < Tokens; ++t) {
            F32& total = out[p * Tokens + t][v];
            total = T::add_block(total, dots[t][0], w, v, x[t].blocks[b]);
          }
        }
      }
    }
  }

  __attribute__((noinline)) static void multiply(float* result, const Panels& panels, const uint8_t* input,
                                                 int tokens, int cols) {
    auto* out = reinterpret_cast<Totals*>(result);
    const auto* x = reinterpret_cast<const InputSlab*>(input + tokens * input_bytes(panels.column));
    const int all = cols / L::kColumns;
    if (panels.column == 0) __builtin_memset(result, 0, sizeof(Totals) * panels.count * tokens);
    if (tokens <= kDirectTokens)
      return with_count<kDirectTokens>(tokens, [&](auto n) { direct<n.kValue>(out, panels, x, all); });

    const size_t tiles = (tokens + T::kSlabTokens - 1) / T::kSlabTokens;
    for (int first = 0; first < all; first += kSlabBlocks, x += tokens) {
      const int blocks = lesser(all - first, kSlabBlocks);
      for (int p = 0; p < panels.count; p += kSlabPanels) {
        UnpackedBlock<S> slab[kSlabBlocks];
        Prefetcher next_slabs[kSlabPanels];
        LLAMACORE_ROLLED
        for (int i = 0; i < kSlabPanels; ++i)
          next_slabs[i] = unpack_panel(slab, i, panels, p + i, first, blocks, tiles);
        T::add_slab(out + p * tokens, slab, x, blocks, tokens, next_slabs);
      }
    }
  }
};

}  // namespace
}  // namespace llamacore
