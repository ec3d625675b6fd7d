// Matmul with float weights, summed in float32 in column order.
#include "cpu/kernels/float_tile.h"

namespace llamacore {
namespace {

template <class Float>
struct FloatMatmul {
  static constexpr int kTokens = (kManyRegisters ? 20 : 12) / kPanelVectors;
  static constexpr int kPromptPanels = kStreams;
  static constexpr int kSlab = 64;  // columns; the input is [slab][token][kSlab]
  static constexpr size_t kColumnBytes = kPanelRows * Float::kBits / 8;

  static size_t input_bytes(int cols) { return sizeof(float) * kSlab * ((cols + kSlab - 1) / kSlab); }

  static void prepare(uint8_t* input, int token, int tokens, const float* row, int cols) {
    float* to = reinterpret_cast<float*>(input) + token * kSlab;
    for (int first = 0; first < cols; first += kSlab, to += tokens * kSlab) {
      __builtin_memcpy(to, row + first, sizeof(float) * lesser(kSlab, cols - first));
    }
  }

  template <int Tokens>
  LLAMACORE_INLINE static void tile(float* out, const uint8_t* w, const float* x, int count, size_t ahead) {
    F32 sums[Tokens][kPanelVectors];
    load_tile(sums, out, kPanelRows);
    add_products<Float>(sums, x, kSlab, w, 0, kColumnBytes, count, ahead);
    store_tile(out, kPanelRows, sums);
  }

  // With one tile of tokens, memory sets the pace, so the panels take short turns.
  template <int Tokens>
  static void direct(float* out, const Panels& panels, const float* x, int cols) {
    constexpr int kTurn = Tokens <= 2 ? 8 : 32;
    for (int first = 0; first < cols; first += kTurn) {
      for (int p = 0; p < panels.count; ++p) {
        tile<Tokens>(out + p * Tokens * kPanelRows, panels.start[p] + first * kColumnBytes,
                     x + first / kSlab * Tokens * kSlab + first % kSlab, lesser(kTurn, cols - first),
                     panels.ahead[p]);
      }
    }
  }

  static void multiply(float* out, const Panels& panels, const uint8_t* input, int tokens, int cols) {
    const auto* x = reinterpret_cast<const float*>(input + tokens * input_bytes(panels.column));
    if (panels.column == 0) __builtin_memset(out, 0, sizeof(float) * kPanelRows * panels.count * tokens);
    if (tokens <= kTokens)
      return with_count<kTokens>(tokens, [&](auto n) { direct<n.kValue>(out, panels, x, cols); });

    for (int first = 0; first < cols; first += kSlab, x += tokens * kSlab) {
      const int count = lesser(cols - first, kSlab);
      for (int p = 0; p < panels.count; ++p) {
        const uint8_t* w = panels.start[p] + first * kColumnBytes;
        for (int t = 0; t < tokens; t += kTokens) {
          with_count<kTokens>(tokens - t, [&](auto n) {
            tile<n.kValue>(out + (p * tokens + t) * kPanelRows, w, x + t * kSlab, count,
                           t == 0 ? greater(kSlab * kColumnBytes, panels.ahead[p]) : 0);
          });
        }
      }
    }
  }
};

}  // namespace

const MatmulKernel* LLAMACORE_FLOAT_ISA::float_matmul(Type type) {
  if (type == Type::kF32) return &kMatmul<FloatMatmul<Float32>>;
  if (type == Type::kF16) return &kMatmul<FloatMatmul<Float16>>;
  return type == Type::kBF16 ? &kMatmul<FloatMatmul<BFloat16>> : nullptr;
}

}  // namespace llamacore
