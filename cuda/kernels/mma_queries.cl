// Queries as `mma_attend` reads them, in float16. A warp has one head of one token. Those for the kept prefix
// follow all the others.
#include "half_cache.cl"

KERNEL mma_queries(GLOBAL ushort* out, GLOBAL const int* metadata, GLOBAL const float* queries,
                   GLOBAL const float* norm, ARGS(AttentionArgs)) {
  const int lane = THREAD % LANES, heads = args.tokens * args.heads, prefix = GROUP_Y;
  const int head = min(GROUP_X * (THREADS / LANES) + THREAD / LANES, heads - 1);
  GLOBAL const int* rope = metadata + view_of(metadata, head / args.heads, prefix).rope;
  AWAIT_INPUTS;
  ushort halves[KEY_SIZE / LANES];
  head_halves(halves, queries + args.queries + (size_t)head * args.key_size, norm, rope, args, lane);
  UNROLL
  for (int i = 0; i < KEY_SIZE; i += LANES)
    out[((size_t)prefix * heads + head) * KEY_SIZE + i + lane] = halves[i / LANES];
}
