// Operations on one row: norms, sums, and conversions to the KV cache's formats.
#include "cpu/kernels/cache_codes.h"

namespace llamacore {
namespace {

float sum_of_squares(const float* x, int count, float scale) {
  F32 sums[4] = {};
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    LLAMACORE_UNROLL
    for (int v = 0; v < 4; ++v) {
      const F32 scaled = load<F32>(x + i + v * kLanes) * scale;
      sums[v] = fma(scaled, scaled, sums[v]);
    }
  }
  float sum = sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += x[i] * scale * (x[i] * scale);
  return sum;
}

LLAMACORE_INLINE F32 within_halves(F32 x) { return lesser(splat(65504.0F), greater(splat(-65504.0F), x)); }

// The number of the largest size gets the code -127, or -8.
template <int Bits>
LLAMACORE_INLINE void quantize_cache_block(uint8_t* out, const float* in) {
  constexpr int kVectors = kCacheBlock / kLanes;
  constexpr float kExtreme = Bits == 8 ? -127 : -8;
  I32 largest{};  // with the sign as the last bit. Compared as integers, a NaN wins and reaches the output.
  for (int v = 0; v < kVectors; ++v) {
    const U32 bits = load<U32>(in + v * kLanes);
    largest = greater(largest, as<I32>((bits & 0x7FFFFFFE) | bits >> 31));
  }
  const U32 winner = as<U32>(max_lanes(largest));
  uint8_t halves[2 * kLanes];
  store_halves(halves, within_halves(as<F32>(winner | winner << 31) / kExtreme));
  __builtin_memcpy(out, halves, 2);

  const F32 scale = load_halves(halves), inverse = scale == 0 ? F32{} : 1.0F / scale;
  F32 scaled[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const F32 x = load<F32>(in + v * kLanes) * inverse;
    scaled[v] = lesser(greater(x, splat(kExtreme)), splat(Bits == 8 ? 127.0F : 7.0F));
  }
  if constexpr (Bits == 8) return round_to_bytes(out + 2, scaled);
  uint8_t codes[kCacheBlock];
  round_to_bytes(codes, scaled);
  for (int i = 0; i < 16; ++i) out[2 + i] = static_cast<uint8_t>((codes[i] & 15) | codes[16 + i] << 4);
}

}  // namespace

void LLAMACORE_FLOAT_ISA::add_scaled(float* __restrict out, const float* __restrict in, float scale,
                                     int count) {
  for (int i = 0; i < count; ++i) out[i] += in[i] * scale;
}

void LLAMACORE_FLOAT_ISA::center(float* out, const float* in, int count) {
  F32 sums{};
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) sums += load<F32>(in + i);
  float sum = sum_lanes(sums);
  for (; i < count; ++i) sum += in[i];
  const float mean = sum / static_cast<float>(count);
  for (i = 0; i < count; ++i) out[i] = in[i] - mean;
}

void LLAMACORE_FLOAT_ISA::rms_norm(float* out, const float* in, const float* weight, float epsilon,
                                   int count) {
  float scale = 1;
  float sum = sum_of_squares(in, count, scale);
  if (sum > __FLT_MAX__) {  // the squares overflowed
    scale = 0x1p-80F;
    sum = sum_of_squares(in, count, scale);
  }
  const float mean = sum / static_cast<float>(count) + epsilon * scale * scale;
  const float factor = 1 / __builtin_sqrtf(greater(__FLT_MIN__, mean));
  for (int i = 0; i < count; ++i) out[i] = in[i] * scale * factor * weight[i];
}

void LLAMACORE_FLOAT_ISA::to_halves(uint8_t* out, const float* in, int count) {
  for (int i = 0; i < count; i += kLanes) store_halves(out + 2 * i, within_halves(load<F32>(in + i)));
}

void LLAMACORE_FLOAT_ISA::from_halves(float* out, const uint8_t* in, int count) {
  for (int i = 0; i < count; i += kLanes) store(out + i, load_halves(in + 2 * i));
}

void LLAMACORE_FLOAT_ISA::to_cache_blocks(uint8_t* out, CacheType type, const float* in, int count) {
  with_codes(type, [&]<class Codes>(Codes) {
    if constexpr (Square<Codes>::kScaled) {
      for (int i = 0; i < count; i += kCacheBlock, out += 2 + Square<Codes>::kRowBytes)
        quantize_cache_block<Codes::kBits>(out, in + i);
    } else {
      to_halves(out, in, count);
    }
  });
}

}  // namespace llamacore
