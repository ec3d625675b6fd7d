// Folds the segments that the groups of `attend` have left. A group has one query of a tile.
#include "segments.cl"

KERNEL fold_segments(GLOBAL float* out, GLOBAL const float* records, GLOBAL const int* metadata,
                     GLOBAL const float* sinks, ARGS(AttentionArgs)) {
  AWAIT_INPUTS;
  const Tile tile = find_tile(metadata, args, GROUP_X);
  const int segments = count_segments(metadata, tile, 1) + count_segments(metadata, tile, 0);
  const size_t head = token_of(tile, GROUP_Y) * args.heads + head_of(tile, GROUP_Y);
  for (int i = THREAD; i < args.value_size && GROUP_Y < tile.count; i += THREADS) {
    Softmax whole = empty_softmax(sinks, head_of(tile, GROUP_Y), args);
    float sum = 0;
    UNROLL_BY(8)
    for (int segment = 0; segment < segments; ++segment) {
      GLOBAL const float* record = records + record_at(GROUP_X, GROUP_Y, segment, args);
      const Softmax part = {record[args.value_size], record[args.value_size + 1]};
      sum = folded(sum, record[i], fold_softmax(&whole, part));
    }
    out[args.out + head * args.value_size + i] = sum / whole.total;
  }
}
