// Replaces the cached key of a block's last position by the block's: the mean of its keys, through a norm and
// RoPE. A group has one block. `ends` has for each its last token, and the RoPE table of its first position.
#include "indexer.cl"

KERNEL block_keys(GLOBAL uchar* cache, GLOBAL const int* metadata, GLOBAL const int* ends,
                  GLOBAL const float* norm, ARGS(IndexerArgs)) {
  SHARED float4 means[MAX_VALUE_SIZE / 4];
  SHARED float key[MAX_VALUE_SIZE];
  SHARED float2 scratch[THREADS + 8];
  AWAIT_INPUTS;
  LOCAL float* mean = (LOCAL float*)means;
  const int id = THREAD, size = args.cache.value_size, padded = (size + CACHE_BLOCK - 1) & -CACHE_BLOCK;
  const int bits = args.cache.value_bits;
  ends += GROUP_X * (1 + 2 * args.cache.rope_pairs);
  const View view = view_of(metadata, ends[0], 0);
  const HeadOffsets offsets = value_offsets(args.cache, 0);

  float squares = 0;
  for (int i = id; i < padded / 4; i += THREADS) {
    float4 sum = FLOAT4(0, 0, 0, 0);
    for (int position = view.end - args.block; position < view.end; ++position) {
      GLOBAL const uchar* own = cache + position_at(metadata, view.pages, position, args.cache);
      sum += unit_floats(load_unit(own, offsets, i / 2, bits), i % 2, bits) * (1 / (float)args.block);
    }
    means[i] = sum, squares = add_dot(squares, sum, sum);
  }
  const float factor = rsqrt(sum_and_max(squares, 0, scratch, id).x / (float)size + args.cache.epsilon);
  for (int i = id; i < size; i += THREADS) mean[i] *= factor * norm[i];
  BARRIER;
  for (int i = id; i < padded; i += THREADS) key[i] = rotated_in(mean, ends + 1, i, args.cache.rope_pairs);
  BARRIER;
  put_head(cache + position_at(metadata, view.pages, view.position, args.cache), offsets, key, padded, bits,
           id);
}
