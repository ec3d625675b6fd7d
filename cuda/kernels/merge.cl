// Combines the splits of `mma_decode` or `split_attend`. Each has left its sums, its largest score and its
// total weight. A group has one query of a tile.
#include "attention_metadata.cl"

KERNEL merge(GLOBAL float* out, GLOBAL const float* parts, GLOBAL const int* metadata, ARGS(AttentionArgs)) {
  SHARED float2 scratch[THREADS + 8];
  SHARED float rescales[THREADS];
  AWAIT_INPUTS;
  const Tile tile = find_tile(metadata, args, GROUP_X);
  const int id = THREAD, step = args.value_size + 2;
  const size_t head = token_of(tile, GROUP_Y) * args.heads + head_of(tile, GROUP_Y);
  parts += head * args.splits * step;

  const float top = id < args.splits ? parts[id * step + args.value_size] : NO_SCORE;
  const float total = id < args.splits ? parts[id * step + args.value_size + 1] : 0;
  const float rescale = exp(top - sum_and_max(0, top, scratch, id).y);
  rescales[id] = rescale;
  const float whole = sum_and_max(total * rescale, 0, scratch, id).x;
  for (int i = id; i < args.value_size && GROUP_Y < tile.count; i += THREADS) {
    float sum = 0;
    UNROLL_BY(8)
    for (int split = 0; split < args.splits; ++split)
      sum = MAD(parts[split * step + i], rescales[split], sum);
    out[args.out + head * args.value_size + i] = sum / whole;
  }
}
