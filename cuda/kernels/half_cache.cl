// The KV cache as float16, for attention on the tensor cores.
#include "kv_cache.cl"

// The softmax's weights are scaled up by this, so that float16 keeps the small ones.
#define WEIGHT_SCALE 0x1p14F

INLINE uint4 unit_halves(uint4 unit, int bits) {
  if (bits == 16) return unit;
  const float4 a = unit_floats(unit, 0, bits), b = unit_floats(unit, 1, bits);
  return UINT4(pair_of(a.x, a.y), pair_of(a.z, a.w), pair_of(b.x, b.y), pair_of(b.z, b.w));
}

INLINE uint bounded_pair(float low, float high) {
  return pair_of(clamp_abs(low, 65504), clamp_abs(high, 65504));
}
