// A matmul's input as float16, one slice of one token at a time (half_weights.cl).
#include "float_math.cl"

// A lane's eight columns of a slice.
typedef struct {
  float4 low, high;
} Eight;

INLINE Eight load_eight(GLOBAL const float* row, int slice, MatmulArgs args, int lane) {
  const int column = 2 * TILE_COLS * slice + 8 * lane;
  Eight out = {FLOAT4(0, 0, 0, 0), FLOAT4(0, 0, 0, 0)};
  if (args.cols % 8 != 0) {
    out.low = load4(row, column, args.cols), out.high = load4(row, column + 4, args.cols);
  } else if (column < args.cols) {
    out = *(GLOBAL const Eight*)(row + column);
  }
  return out;
}

INLINE Eight load_norm(GLOBAL const float* norm, int slice, MatmulArgs args, int lane) {
  const Eight ones = {FLOAT4(1, 1, 1, 1), FLOAT4(1, 1, 1, 1)};
  return args.normed ? load_eight(norm, slice, args, lane) : ones;
}

// A whole warp calls it. The slice is divided by a power of two that brings its largest number to 2^14, so
// that none overflows. `scale` gets that power, and the sum of the squares for an RMS norm.
INLINE uint4 round_slice(Eight x, Eight norm, PRIVATE float2* scale) {
  float4 a = x.low * norm.low, b = x.high * norm.high;
  const uint exponent = clamp(warp_max_bits(max(abs_max_bits(a), abs_max_bits(b))) >> 23, 15U, 254U);
  *scale =
      FLOAT2(AS_FLOAT((exponent - 14) << 23), warp_sum(add_dot(add_dot(0, x.low, x.low), x.high, x.high)));
  a *= inverse_power(scale->x), b *= inverse_power(scale->x);
  return UINT4(pair_of(a.x, a.z), pair_of(a.y, a.w), pair_of(b.x, b.z), pair_of(b.y, b.w));
}

// The tokens that the scales of a slice have room for, and so does the input for `wgmma_matmul`.
INLINE size_t padded_tokens(MatmulArgs args) { return (size_t)((args.tokens + 7) / 8 * 8); }
