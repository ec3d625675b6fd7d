// Rounds a matmul's input for the tensor cores. A warp has one slice of one token.
//
// The order is [tile][quarter of a chunk's 32 columns: 4][token][chunk: 4][8], as `mma_matmul` reads it.
// For WARPGROUPS it is [tile][token / 8][pair of a chunk's columns: 16][token % 8][chunk: 4][2],
// as `wgmma_matmul` does. That of `scales` is [slice][token].
#include "half_input.cl"

KERNEL mma_input(GLOBAL uint4* out, GLOBAL float2* scales, GLOBAL const float* in, GLOBAL const float* norm,
                 GLOBAL const int* routes, ARGS(MatmulArgs)) {
  const int lane = THREAD % LANES, token = GROUP_X * (THREADS / LANES) + THREAD / LANES, slice = GROUP_Y;
  const Eight weights = load_norm(norm, slice, args, lane);
  AWAIT_INPUTS;
  if (token >= args.tokens) return;
  in += args.in + input_row(routes, args, token) * args.cols;
  float2 scale;
  const uint4 halves = round_slice(load_eight(in, slice, args, lane), weights, args, &scale);
  if (lane == 0) scales[slice * padded_tokens(args) + token] = scale;

  const int tile = 2 * slice + lane / 16, chunk = lane / 4 % 4, quarter = lane % 4;
#if WARPGROUPS
  GLOBAL uint* to =
      (GLOBAL uint*)(out + (tile * padded_tokens(args) + token / 8 * 8) * 16 + quarter * 32 + token % 8) +
      chunk;
  to[0] = halves.x, to[32] = halves.y, to[64] = halves.z, to[96] = halves.w;
#else
  out[((size_t)(4 * tile + quarter) * args.tokens + token) * 4 + chunk] = halves;
#endif
}
