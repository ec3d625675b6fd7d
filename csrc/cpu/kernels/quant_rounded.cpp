// Matmul with 16-bit float weights in 16-bit integers, which x86 multiplies at up to twice the rate of
// floats.
//
// A slab of a row, of weights or of inputs, is scaled so that its Euclidean norm just fits an int16. Then so
// does each of its numbers, and by the Cauchy-Schwarz inequality a dot product fits an int32. The root mean
// square of the rounding is 0.00014 of the slab's own, about as if it were rounded to float16.
#include "cpu/kernels/float_tile.h"

namespace llamacore {
namespace {

constexpr int kSlab = 256;          // columns
constexpr int kRun = 2 * kLanes;    // a column is paired with the one that is half a run further on
constexpr float kNorm = 32700;      // this leaves room for the rounding
constexpr float kFloor = 0x1p-80F;  // of a sum of squares, so that zeros have a scale too

[[maybe_unused]] LLAMACORE_INLINE U32 rounded_pair(F32 low, F32 high, F32 factor) {
  const F32 shift = splat(0x1.8p23F);  // it leaves the nearest integer in the low bits
  return (as<U32>(fma(low, factor, shift)) & 0xFFFF) | as<U32>(fma(high, factor, shift)) << 16;
}

struct RoundedInput {
  uint32_t pairs[kSlab / 2];
  float scale;
};

template <class Float>
struct RoundedMatmul {
  static constexpr int kPromptPanels = 8, kTokens = 6;
  static constexpr size_t kColumnBytes = kPanelRows * Float::kBits / 8;

  // Two vectors of rows.
  struct Weights {
    U32 pairs[kSlab / 2][2];
    F32 scales[2];
  };

  // The input is [slab][token].
  static size_t input_bytes(int cols) { return sizeof(RoundedInput) * ((cols + kSlab - 1) / kSlab); }

  static void prepare(uint8_t* input, int token, int tokens, const float* row, int cols) {
    RoundedInput* to = reinterpret_cast<RoundedInput*>(input) + token;
    for (int first = 0; first < cols; first += kSlab, to += tokens) {
      const float* x = row + first;
      float padded[kSlab];
      if (cols - first < kSlab) {
        __builtin_memset(padded, 0, sizeof padded);
        x = static_cast<float*>(__builtin_memcpy(padded, x, sizeof(float) * (cols - first)));
      }
      F32 squares[4] = {};
      LLAMACORE_UNROLL
      for (int v = 0; v < kSlab / kLanes; ++v) {
        const F32 each = load<F32>(x + v * kLanes);
        squares[v % 4] = fma(each, each, squares[v % 4]);
      }
      to->scale =
          __builtin_sqrtf(fold_lanes(squares[0] + squares[1] + (squares[2] + squares[3])) + kFloor) / kNorm;
      const F32 factor = splat(1 / to->scale);
      for (int i = 0; i < kSlab; i += kRun)
        store(to->pairs + i / 2, rounded_pair(load<F32>(x + i), load<F32>(x + i + kLanes), factor));
    }
  }

  static void unpack(Weights& out, int v, const uint8_t* w, int lane, int count) {
    const auto column = [&](int k) { return k < count ? Float::read(w + k * kColumnBytes, lane) : F32{}; };
    F32 squares[4] = {};
    for (int k = 0; k < count; k += 4) {
      LLAMACORE_UNROLL
      for (int i = 0; i < 4; ++i) squares[i] = fma(column(k + i), column(k + i), squares[i]);
    }
    const F32 sums = squares[0] + squares[1] + (squares[2] + squares[3]) + kFloor;
    for (int i = 0; i < kLanes; ++i) out.scales[v][i] = __builtin_sqrtf(sums[i]) / kNorm;
    const F32 factor = 1.0F / out.scales[v];
    for (int k = 0; k < count; k += kRun) {
      for (int i = 0; i < kLanes; ++i)
        out.pairs[k / 2 + i][v] = rounded_pair(column(k + i), column(k + i + kLanes), factor);
    }
  }

  // The second vector's sums lie `apart` from the first's.
  template <int Tokens>
  __attribute__((noinline)) static void tile(float* __restrict out, size_t apart, const Weights& w,
                                             const RoundedInput* x, int pairs) {
    U32 dots[Tokens][2];
    LLAMACORE_UNROLL
    for (int t = 0; t < Tokens; ++t) dots[t][0] = dots[t][1] = U32{};
    LLAMACORE_ROLLED
    for (int k = 0; k < pairs; ++k) {
      const U32 low = w.pairs[k][0], high = w.pairs[k][1];
      LLAMACORE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const U32 pair = splat(x[t].pairs[k]);
        dots[t][0] = dot2(dots[t][0], low, pair);
        dots[t][1] = dot2(dots[t][1], high, pair);
      }
    }
    LLAMACORE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      LLAMACORE_UNROLL
      for (int v = 0; v < 2; ++v) {
        float* to = out + t * kPanelRows + v * apart;
        store(to, fma(to_floats(dots[t][v]), w.scales[v] * x[t].scale, load<F32>(to)));
      }
    }
  }

  static void multiply(float* out, const Panels& panels, const uint8_t* input, int tokens, int cols) {
    const auto* x = reinterpret_cast<const RoundedInput*>(input + tokens * input_bytes(panels.column));
    const auto place = [&](int vector) {
      return out + static_cast<size_t>(vector / kPanelVectors) * tokens * kPanelRows +
             vector % kPanelVectors * kLanes;
    };
    // A vector without a partner is done twice.
    const int vectors = (panels.count * kPanelVectors + 1) / 2 * 2;
    if (panels.column == 0) __builtin_memset(out, 0, sizeof(float) * kLanes * vectors * tokens);
    for (int first = 0; first < cols; first += kSlab, x += tokens) {
      const int count = lesser(cols - first, kSlab), pairs = (count + kRun - 1) / kRun * kLanes;
      Weights slabs[kPromptPanels * kPanelVectors / 2];
      for (int v = 0; v < vectors; ++v) {
        const uint8_t* w = panels.start[lesser(v / kPanelVectors, panels.count - 1)] + first * kColumnBytes;
        unpack(slabs[v / 2], v % 2, w, v % kPanelVectors * kLanes, count);
      }
      for (int t = 0; t < tokens; t += kTokens) {
        Prefetcher next(x + lesser(t + kTokens, tokens), kTokens * sizeof *x, greater(vectors / 2, 1));
        for (int v = 0; v < vectors; v += 2) {
          next.advance();
          with_count<kTokens>(tokens - t, [&](auto n) {
            tile<n.kValue>(place(v) + t * kPanelRows, place(1) - out, slabs[v / 2], x + t, pairs);
          });
        }
      }
    }
  }
};

}  // namespace

// With four lanes, as on ARM64, integers are no faster than floats.
const MatmulKernel* LLAMACORE_ISA::rounded_matmul([[maybe_unused]] Type type) {
  if constexpr (kLanes > 4) {
    if (type == Type::kF16) return &kMatmul<RoundedMatmul<Float16>>;
    if (type == Type::kBF16) return &kMatmul<RoundedMatmul<BFloat16>>;
  }
  return nullptr;
}

}  // namespace llamacore
