// What the kernels of the indexer share. They are compiled once for all sizes and types of its cache.
#include "kv_cache.cl"

// The whole blocks that reach into a token's kept prefix, or into its window.
typedef struct {
  int first, count;
} Blocks;

INLINE Blocks candidates(GLOBAL const int* metadata, int token, int prefix, int block) {
  const View view = view_of(metadata, token, prefix);
  const int whole = view_of(metadata, token, 0).end / block;
  const Blocks out = {view.first / block, min((view.end + block - 1) / block, whole) - view.first / block};
  return out;
}

// Number i of a query or a block's key, after RoPE.
INLINE float rotated_in(LOCAL const float* x, GLOBAL const int* rope, int i, int pairs) {
  if (i >= 2 * pairs) return x[i];
  const int pair = i % pairs;
  return x[i] * AS_FLOAT(rope[2 * pair]) +
         (i < pairs ? -x[i + pairs] : x[pair]) * AS_FLOAT(rope[2 * pair + 1]);
}
