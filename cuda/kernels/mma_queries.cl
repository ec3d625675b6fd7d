// Queries as `mma_attend` reads them: scaled, rotated, in float16. A group is a warp, and has one head of one
// token. Those for the kept prefix follow all the others.
#include "half_cache.cl"

KERNEL mma_queries(GLOBAL uint* out, GLOBAL const int* metadata, GLOBAL const float* queries,
                   GLOBAL const float* norm, ARGS(AttentionArgs)) {
  SHARED float q[KEY_SIZE];
  AWAIT_INPUTS;
  const int token = GROUP_X / args.heads, prefix = GROUP_Y;
  const View view = view_of(metadata, token, prefix);
  if (view.end == 0) return;
  queries += args.queries + (size_t)GROUP_X * args.key_size;
  const float factor = norm_factor(warp_sum(squares_of(queries, THREAD, LANES, args)), args);
  UNROLL
  for (int i = 0; i < KEY_SIZE; i += LANES)
    q[i + THREAD] =
        args.scale * HADAMARD_SCALE * factor * rotated(queries, norm, metadata + view.rope, i + THREAD, args);
  hadamard(q, KEY_SIZE, THREAD, args);
  out += ((size_t)prefix * args.tokens * args.heads + GROUP_X) * (KEY_SIZE / 2);
  for (int i = THREAD; i < KEY_SIZE / 2; i += THREADS) out[i] = bounded_pair(q[2 * i], q[2 * i + 1]);
}
