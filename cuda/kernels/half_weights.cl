// Weights as float16, decoded in registers for the tensor cores.
#include "matmul_common.cl"

typedef struct {
  uint scale[PARTS], min[PARTS];
} HalfScales;

INLINE HalfScales half_scales(Chunk chunk, float factor) {
  const Scales s = scales_of(chunk);
  HalfScales out;
  UNROLL
  for (int part = 0; part < PARTS; ++part) {
    out.scale[part] = pair_of(s.scale[part] * factor, s.scale[part] * factor);
    out.min[part] = MINS ? pair_of(s.min[part] * factor, s.min[part] * factor) : 0;
  }
  return out;
}

// Columns 4j to 4j + 3.
INLINE uint2 half_weights(Chunk chunk, HalfScales s, float factor, int j) {
#if BITS == 16 && !BFLOAT
  return UINT2(chunk.words[2 * j], chunk.words[2 * j + 1]);
#elif BITS > 8
  const float4 w = codes(chunk, j) * factor;
  return UINT2(pair_of(w.x, w.y), pair_of(w.z, w.w));
#else
  // Under the byte 0x64, a code is the float16 1024 + code.
  const uint q = four_codes(chunk, j), zero = 0x64006400U + ZERO * 0x10001U, part = j * PARTS / 8;
  return UINT2(pair_fma(pair_minus(permute(q, 0x64, 0x4140), zero), s.scale[part], s.min[part]),
               pair_fma(pair_minus(permute(q, 0x64, 0x4342), zero), s.scale[part], s.min[part]));
#endif
}
