// A matmul's input as float16, one slice of one token at a time (half_weights.cl).
#include "float_math.cl"

// The rows of a quantized matrix are whole blocks.
#if defined(BITS) && BITS <= 8
#define ANY_WIDTH 0
#else
#define ANY_WIDTH 1
#endif

// A lane's eight columns of a slice.
typedef struct {
  float4 low, high;
} Eight;

INLINE Eight load_eight(GLOBAL const float* row, int slice, MatmulArgs args, int lane) {
  const int column = 2 * TILE_COLS * slice + 8 * lane;
  Eight out = {FLOAT4(0, 0, 0, 0), FLOAT4(0, 0, 0, 0)};
  if (ANY_WIDTH && args.cols % 8 != 0) {
    out.low = load4(row, column, args.cols), out.high = load4(row, column + 4, args.cols);
  } else if (column < args.cols) {
    out = *(GLOBAL const Eight*)(row + column);
  }
  return out;
}

INLINE Eight load_norm(GLOBAL const float* norm, int slice, MatmulArgs args, int lane) {
  const Eight unused = {FLOAT4(0, 0, 0, 0), FLOAT4(0, 0, 0, 0)};
  return args.normed ? load_eight(norm, slice, args, lane) : unused;
}

INLINE float largest_size(float4 a) { return fmax(fmax(fabs(a.x), fabs(a.y)), fmax(fabs(a.z), fabs(a.w))); }

// A whole warp calls it. The slice is divided by a power of two that brings its largest number to 2^14, so
// that none overflows. `scale` gets that power, and the sum of the squares for an RMS norm.
INLINE uint4 round_slice(Eight x, Eight norm, MatmulArgs args, PRIVATE float2* scale) {
  float4 a = x.low, b = x.high;
  scale->y = 0;
  if (args.normed) scale->y = warp_sum(add_dot(add_dot(0, a, a), b, b)), a *= norm.low, b *= norm.high;
  const uint exponent =
      clamp(warp_max_bits(AS_UINT(fmax(largest_size(a), largest_size(b)))) >> 23, 15U, 254U);
  scale->x = AS_FLOAT((exponent - 14) << 23);
  a *= inverse_power(scale->x), b *= inverse_power(scale->x);
  return UINT4(pair_of(a.x, a.z), pair_of(a.y, a.w), pair_of(b.x, b.z), pair_of(b.y, b.w));
}

// The tokens that the scales of a slice have room for, and so does the input for `wgmma_matmul`.
INLINE size_t padded_tokens(MatmulArgs args) { return (size_t)((args.tokens + 7) / 8 * 8); }
