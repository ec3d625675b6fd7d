// A matmul's input as float16, through an RMS norm if there is one. A group has one token.
//
// Each token gets a power of two that brings its largest number to 2^14, so none overflows.
// The order is [tile][quarter of a chunk's 32 columns: 4][token][chunk: 4][8], as `mma_matmul` reads it.
// For WARPGROUPS it is [tile][token / 8][pair of a chunk's columns: 16][token % 8][chunk: 4][2],
// as `wgmma_matmul` does.
#include "float_math.cl"

KERNEL mma_input(GLOBAL uint4* out, GLOBAL float* scales, GLOBAL const float* in, GLOBAL const float* norm,
                 GLOBAL const int* routes, ARGS(MatmulArgs)) {
  SHARED float2 scratch[THREADS + 8];
  AWAIT_INPUTS;
  const int id = THREAD;
  in += args.in + input_row(routes, args, GROUP_X) * args.cols;
  float squares = 0;
  uint largest = 0;
  UNROLL_BY(4)
  for (int at = 4 * id; at < args.cols; at += 4 * THREADS) {
    const float4 x = load4(in, at, args.cols);
    squares = add_dot(squares, x, x);
    largest = max(largest, abs_max_bits(args.normed ? x * load4(norm, at, args.cols) : x));
  }
  const float2 all = sum_and_max(squares, AS_FLOAT(largest), scratch, id);
  const uint exponent = clamp(AS_UINT(all.y) >> 23, 15U, 254U);
  const float factor = AS_FLOAT((268 - exponent) << 23);
  if (id == 0)
    scales[GROUP_X] =
        AS_FLOAT((exponent - 14) << 23) * (args.normed ? rsqrt(all.x / (float)args.cols + args.epsilon) : 1);

#define FOUR_AT(at) \
  (args.normed ? load4(in, at, args.cols) * load4(norm, at, args.cols) : load4(in, at, args.cols)) * factor
#if WARPGROUPS
  for (int i = id; i < 8 * args.tiles; i += THREADS) {
    const int at = i / 8 * TILE_COLS + i % 8 * 4;
    const float4 a = FOUR_AT(at), b = FOUR_AT(at + 32), c = FOUR_AT(at + 64), d = FOUR_AT(at + 96);
    GLOBAL uint4* to =
        out + (((size_t)(i / 8) * ((args.tokens + 7) / 8) + GROUP_X / 8) * 8 + i % 8) * 16 + GROUP_X % 8;
    to[0] = UINT4(pair_of(a.x, a.y), pair_of(b.x, b.y), pair_of(c.x, c.y), pair_of(d.x, d.y));
    to[8] = UINT4(pair_of(a.z, a.w), pair_of(b.z, b.w), pair_of(c.z, c.w), pair_of(d.z, d.w));
  }
#else
  UNROLL_BY(2)
  for (int i = id; i < 16 * args.tiles; i += THREADS) {
    const float4 a = FOUR_AT(8 * i), b = FOUR_AT(8 * i + 4);
    out[((size_t)(i / 16 * 4 + i % 4) * args.tokens + GROUP_X) * 4 + i / 4 % 4] =
        UINT4(pair_of(a.x, a.y), pair_of(a.z, a.w), pair_of(b.x, b.y), pair_of(b.z, b.w));
  }
#endif
}
