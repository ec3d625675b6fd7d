// The score of each candidate block: the sum over a token's heads of relu(q k). A thread has one block. A
// token's first groups take those of its kept prefix, which its queries meet with another rotation.
#include "indexer.cl"

KERNEL score_blocks(GLOBAL float* scores, GLOBAL const uchar* cache, GLOBAL const int* metadata,
                    GLOBAL const float* queries, ARGS(IndexerArgs)) {
  SHARED float head[MAX_VALUE_SIZE];
  SHARED float4 q[MAX_VALUE_SIZE / 4];
  AWAIT_INPUTS;
  const int id = THREAD, token = args.first + GROUP_X, size = args.cache.value_size,
            bits = args.cache.value_bits;
  const int units = (size + 7) / 8, kept = candidates(metadata, token, 1, args.block).count;
  const int leading = (kept + THREADS - 1) / THREADS, prefix = GROUP_Y < leading;
  const int own = (GROUP_Y - (prefix ? 0 : leading)) * THREADS + id;
  const Blocks blocks = candidates(metadata, token, prefix, args.block);
  const View view = view_of(metadata, token, prefix);
  if (own < blocks.count)
    cache += position_at(metadata, view.pages, (blocks.first + own + 1) * args.block - 1, args.cache);
  queries += args.cache.queries + (size_t)token * args.cache.heads * size;

  float score = 0;
  for (int h = 0; h < args.cache.heads; ++h) {
    for (int i = id; i < 8 * units; i += THREADS) head[i] = i < size ? queries[h * size + i] : 0;
    BARRIER;
    for (int i = id; i < 8 * units; i += THREADS)
      ((LOCAL float*)q)[i] = rotated_in(head, metadata + view.rope, i, args.cache.rope_pairs);
    BARRIER;
    float product = 0;
    for (int u = 0; u < units && own < blocks.count; ++u) {
      const uint4 raw = load_unit(cache, value_offsets(args.cache, 0), u, bits);
      product = add_dot(add_dot(product, unit_floats(raw, 0, bits), q[2 * u]), unit_floats(raw, 1, bits),
                        q[2 * u + 1]);
    }
    score += product > 0 ? product : 0;  // and no NaN
  }
  if (own < blocks.count) scores[(size_t)GROUP_X * args.most_candidates + (prefix ? 0 : kept) + own] = score;
}
