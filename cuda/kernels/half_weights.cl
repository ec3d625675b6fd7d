// Weights as float16, decoded in registers for the tensor cores.
//
// All the kernels that include this round alike, so that a token's bits do not depend on its batch. A row is
// cut into slices of two tiles. A slice that lacks its second tile reads whatever tile follows, times zeros.
// A slice is one chain of instructions that starts from zero, where instruction j of a tile takes columns 4j
// to 4j + 3 of all four chunks, in the order 0, 2, 1, 3. The slices' sums are then added in order
// (`add_slice`).
#include "matmul_common.cl"

#define NIBBLES (BITS == 4 && !INDEX_BITS && ZERO < 16)

INLINE int count_slices(MatmulArgs args) { return (args.tiles + 1) / 2; }

// All lanes call it.
INLINE void prefetch_slice(GLOBAL const uchar* panel, uint slice, MatmulArgs args, uint lane) {
  const uint at = slice * TWO_TILES_BYTES + 128 * lane;
  if (128 * lane < TWO_TILES_BYTES && at < args.panel_bytes) prefetch_line(panel + at);
}

typedef struct {
  uint scale[PARTS], min[PARTS];
} HalfScales;

// Read as a float16, a code is the subnormal number code * 2^-24, so one multiply-add decodes it.
INLINE HalfScales half_scales(Chunk chunk, float factor) {
  const Scales s = scales_of(chunk);
  HalfScales out;
  UNROLL
  for (int part = 0; part < PARTS; ++part) {
    const float scale = s.scale[part] * (factor * 0x1p24F), least = s.min[part] * factor;
    out.scale[part] = pair_of(scale, scale);
    out.min[part] = MINS ? pair_of(least, least) : pair_times(out.scale[part], (0x8000U | ZERO) * 0x10001U);
  }
  return out;
}

// Columns 4j and 4j + 2, and then 4j + 1 and 4j + 3.
INLINE uint2 half_weights(Chunk chunk, HalfScales s, float factor, int j) {
#if BITS == 16 && !BFLOAT
  const uint a = chunk.words[2 * j], b = chunk.words[2 * j + 1];
  return UINT2(permute(a, b, 0x5410), permute(a, b, 0x7632));
#elif BITS > 8
  const float4 w = codes(chunk, j) * factor;
  return UINT2(pair_of(w.x, w.z), pair_of(w.y, w.w));
#elif NIBBLES    // The high ones stay in place, and get a sixteenth of the scale.
  const uint q = chunk.words[j / 2], mask = 0x000F000FU << j % 2 * 4;
  const uint scale = j % 2 ? pair_times(s.scale[0], 0x2C002C00U) : s.scale[0];
  return UINT2(pair_fma(q & mask, scale, s.min[0]), pair_fma(q >> 8 & mask, scale, s.min[0]));
#elif SIGN_BITS  // A magnitude and a sign are the two bytes of a float16.
  const uint q = codebook_word(chunk, j), signs = signs_of(chunk) << (7 - sign_bit(j)) & 0x80808080U;
  return UINT2(pair_times(permute(q, signs, 0x6240), s.scale[j * PARTS / 8]),
               pair_times(permute(q, signs, 0x7351), s.scale[j * PARTS / 8]));
#else
  const uint q = four_codes(chunk, j), part = j * PARTS / 8;
  return UINT2(pair_fma(q & 0x00FF00FFU, s.scale[part], s.min[part]),
               pair_fma(permute(q, 0, 0x4341), s.scale[part], s.min[part]));
#endif
}

// `scale` is the power of two that `round_slice` took out of the input.
INLINE float add_slice(float total, float sum, float scale) { return fma(sum, scale, total); }

INLINE float rms_factor(float squares, MatmulArgs args) {
  return args.normed ? rsqrt(fma(squares, 1 / (float)args.cols, args.epsilon)) : 1;
}

// Takes the totals of row `at` of both sides, and the token's `rms_factor`.
INLINE void write_totals(Job job, MatmulArgs args, int token, int at, float2 totals, float factor,
                         float2 biases) {
  write_output(job, args, token, at, fma(totals.x * inverse_power(job.sides[0].f16_scale), factor, biases.x),
               fma(totals.y * inverse_power(job.sides[1].f16_scale), factor, biases.y));
}

INLINE float2 biases_at(Job job, int at) {
  return FLOAT2(bias_at(job, job.sides[0], at), bias_at(job, job.sides[1], at));
}
