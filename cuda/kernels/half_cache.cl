// Attention on the tensor cores, with the KV cache as float16.
//
// The kernels for few queries and for many round alike. Each segment gets a softmax of its own in one go,
// and the segments are folded together in order (segments.cl). A score is one chain of instructions over the
// head, where lane 4g + t has the units 4i + t. A segment's sums, and its total weight, are each one chain
// over its positions.
#include "kv_cache.cl"
#include "segments.cl"

#define ONES 0x3C003C00U  // as a pair of float16

INLINE uint4 unit_halves(uint4 unit, int bits) {
  if (bits == 16) return unit;
  const float4 a = unit_floats(unit, 0, bits), b = unit_floats(unit, 1, bits);
  return UINT4(pair_of(a.x, a.y), pair_of(a.z, a.w), pair_of(b.x, b.y), pair_of(b.z, b.w));
}

INLINE void start_unit_copy(LOCAL uint4* to, GLOBAL const uchar* position, HeadOffsets offsets, int unit,
                            int bits) {
  if (bits == 16) {
    start_copy(to, (GLOBAL const uint4*)(position + offsets.codes) + unit);
  } else {
    *to = unit_halves(load_unit(position, offsets, unit, bits), bits);
  }
}

// A warp scales, norms and rotates one head, of which a lane gets every 32nd number. For a quantized cache it
// goes on with the transform of `hadamard`.
INLINE void head_halves(PRIVATE ushort* out, GLOBAL const float* head, GLOBAL const float* norm,
                        GLOBAL const int* rope, AttentionArgs args, int lane) {
  float x[KEY_SIZE / LANES];
  UNROLL
  for (int i = 0; i < KEY_SIZE / LANES; ++i) x[i] = rotated(head, norm, rope, LANES * i + lane, args);
  const float factor =
      args.scale * HADAMARD_SCALE * norm_factor(warp_sum(squares_of(head, lane, LANES, args)), args);
  UNROLL
  for (int i = 0; i < KEY_SIZE / LANES; ++i) {
    x[i] *= factor;
    UNROLL
    for (int apart = 1; apart < (KEY_BITS < 16 ? CACHE_BLOCK : 1); apart *= 2)
      x[i] = fma(lane & apart ? -1.0F : 1.0F, x[i], SIMD_SWAP(x[i], apart));
    out[i] = bounded_half(x[i]);
  }
}

// A product of a query and a key, after its cap.
INLINE float score_at(float product, int position, View view, float slope) {
  return position >= view.first && position < view.end
             ? fma(-slope, (float)(view.position - position), product)
             : -INFINITY;
}

INLINE float quad_max(float value) {
  value = fmax(value, SIMD_SWAP(value, 1));
  return fmax(value, SIMD_SWAP(value, 2));
}

// TOP_WEIGHT is 2^14, so that float16 keeps the small weights.
INLINE uint weight_pair(float low, float high, float top) {
  return pair_of(power_of_two(fma(low - top, LOG2_E, 14.0F)), power_of_two(fma(high - top, LOG2_E, 14.0F)));
}
