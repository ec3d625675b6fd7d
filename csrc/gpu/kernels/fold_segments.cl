// Folds the segments that the groups of an attention kernel have left. A group has FOLD_WIDTH numbers of one
// query of a tile. Only the multiply-adds need to wait for each other, so all the threads first load a round
// of segments, and each finds the factors of one.
#include "segments.cl"

#define ROW (FOLD_WIDTH + 1)  // a segment's numbers, and then its total
#define LOADERS (THREADS / FOLD_WIDTH)

KERNEL fold_segments(GLOBAL float* out, GLOBAL const float* records, GLOBAL const int* metadata,
                     GLOBAL const float* sinks, ARGS(AttentionArgs)) {
  SHARED float terms[THREADS * ROW];
  SHARED float tops[THREADS];
  SHARED float2 rescales[THREADS];
  const Tile tile = find_tile(metadata, args, GROUP_X);
  const int id = THREAD, query = GROUP_Y % MOST_QUERIES,
            i = GROUP_Y / MOST_QUERIES * FOLD_WIDTH + id % FOLD_WIDTH;
  const int segments =
      query < tile.count ? count_segments(metadata, tile, 1) + count_segments(metadata, tile, 0) : 0;
  const size_t head = token_of(tile, query) * args.heads + head_of(tile, query);
  Softmax whole = empty_softmax(sinks, head_of(tile, query), args);
  float sum = id == FOLD_WIDTH ? whole.total : 0;
  AWAIT_INPUTS;

  for (int first = 0; first < segments; first += THREADS) {
    const int count = min(THREADS, segments - first), step = args.value_size + 2;
    GLOBAL const float* record = records + record_at(GROUP_X, query, first, args);
    GLOBAL const float* own = record + min(id, count - 1) * step + args.value_size;
    const Softmax part = {own[0], own[1]};
    float loaded[FOLD_WIDTH];
    UNROLL
    for (int n = 0; n < FOLD_WIDTH; ++n)
      loaded[n] = record[min(n * LOADERS + id / FOLD_WIDTH, count - 1) * step + min(i, args.value_size)];
    UNROLL
    for (int n = 0; n < FOLD_WIDTH; ++n)
      terms[(n * LOADERS + id / FOLD_WIDTH) * ROW + id % FOLD_WIDTH] = loaded[n];
    terms[id * ROW + FOLD_WIDTH] = part.total;

    // The largest score up to each segment.
    float top = tops[id] = fmax(whole.top, part.top);
    BARRIER;
    for (int apart = 1; apart < count; apart *= 2) {
      top = fmax(top, tops[max(id - apart, 0)]);
      BARRIER;
      tops[id] = top;
      BARRIER;
    }
    Softmax before = {id == 0 ? whole.top : tops[max(id - 1, 0)], 0};
    rescales[id] = fold_softmax(&before, part);
    whole.top = tops[count - 1];
    BARRIER;
    UNROLL_BY(8)
    for (int n = 0; n < (id < ROW ? count : 0); ++n) sum = folded(sum, terms[n * ROW + id], rescales[n]);
    BARRIER;
  }
  tops[id] = sum;
  BARRIER;
  whole.total = tops[FOLD_WIDTH];
  if (segments != 0 && id < FOLD_WIDTH && i < args.value_size)
    out[args.out + head * args.value_size + i] = normalized(sum, whole);
}
