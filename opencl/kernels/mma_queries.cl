// Queries as `mma_attend` reads them: scaled, rotated, in float16. A group has one head of one token.
// Those for the kept prefix follow all the others.
#include "kv_cache.cl"

KERNEL mma_queries(GLOBAL uint* out, GLOBAL const int* metadata, GLOBAL const float* queries,
                   ARGS(AttentionArgs)) {
  SHARED float q[KEY_SIZE];
  const int token = GROUP_X / args.heads, prefix = GROUP_Y;
  const View view = view_of(metadata, token, prefix);
  if (view.end == 0) return;
  queries += args.queries + (size_t)GROUP_X * args.key_size;
  for (int i = THREAD; i < KEY_SIZE; i += THREADS)
    q[i] = args.scale * HADAMARD_SCALE * rotated(queries, metadata + view.rope, i, args);
  hadamard(q, KEY_SIZE, THREAD, args);
  out += ((size_t)prefix * args.tokens * args.heads + GROUP_X) * (KEY_SIZE / 2);
  for (int i = THREAD; i < KEY_SIZE / 2; i += THREADS)
    out[i] = pair_of(clamp_abs(q[2 * i], 65504), clamp_abs(q[2 * i + 1], 65504));
}
