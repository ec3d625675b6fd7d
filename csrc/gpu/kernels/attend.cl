// Attention whose bits do not depend on the batch. Each segment of the context gets an online softmax of its
// own, and the segments are folded together in order (segments.cl). A group does all of that for its queries,
// or it takes a single segment (split-KV) and leaves the folding to `fold_segments`.
#include "attend_steps.cl"
#include "segments.cl"

#define OWN ((MAX_VALUE_SIZE + THREADS - 1) / THREADS)  // the most numbers of a result that a thread has

KERNEL attend(GLOBAL float* out, GLOBAL const uchar* cache, GLOBAL const int* metadata,
              GLOBAL const float* queries, GLOBAL const float* slopes, GLOBAL const float* sinks,
              GLOBAL const float* norm,
#if SPARSE
              GLOBAL const int* all_picks,
#endif
              ARGS(AttentionArgs)) {
  DECLARE_MEMORY;
  AWAIT_INPUTS;
  LOCAL float* scores = (LOCAL float*)scratch;
  const int id = THREAD, split = args.splits != 1;
  const Tile tile = find_tile(metadata, args, GROUP_X);

  Softmax softmaxes[QUERIES];
  float results[QUERIES][OWN] = {{0}};
  UNROLL
  for (int r = 0; r < QUERIES; ++r) softmaxes[r] = empty_softmax(sinks, head_of(tile, r), args);

  const int leading = count_segments(metadata, tile, 1);
  for (int prefix = leading != 0; prefix >= 0; --prefix) {
    View views[QUERIES];
    UNROLL
    for (int r = 0; r < QUERIES; ++r) views[r] = view_of(metadata, token_of(tile, r), prefix);
    load_queries((LOCAL float*)q, queries, norm, metadata, views, tile, id, args);

#if SPARSE
    GLOBAL const int* picks = all_picks + metadata[args.keys + token_of(tile, 0)] +
                              (prefix ? 0 : view_of(metadata, token_of(tile, 0), 1).end);
#else
    GLOBAL const int* picks = metadata;  // which nothing reads
#endif
    const int count = count_segments(metadata, tile, prefix), own = GROUP_Y - (prefix ? 0 : leading);
    for (int n = split ? max(own, 0) : 0; n < (split ? min(own + 1, count) : count); ++n) {
      const int start = (views[0].first / SEGMENT + n) * SEGMENT;
      const int first = max(start, views[0].first), end = min(start + SEGMENT, views[QUERIES - 1].end);
      Online online;
      UNROLL
      for (int r = 0; r < QUERIES; ++r) {
        online.top[r] = NO_SCORE, online.total[r] = 0;
        online.sums[r][0] = online.sums[r][1] = FLOAT4(0, 0, 0, 0);
      }
      for (int base = first / THREADS * THREADS; base < end; base += THREADS)
        attend_step(&online, q, scores, tops, places, cache, metadata, slopes, picks, views, tile, base,
                    first, end, id, args);
      BARRIER;

      share_totals((LOCAL float*)tops, scores, &online, id);
      UNROLL
      for (int r = 0; r < QUERIES; ++r) {
        const Softmax part = {online.top[r], share_sums(scratch, tops, &online, r, id)};
        const float2 rescales = fold_softmax(softmaxes + r, part);
        GLOBAL float* record = out + record_at(GROUP_X, r, GROUP_Y, args);
        UNROLL
        for (int k = 0; k < OWN; ++k) {
          const int i = k * THREADS + id;
          if (i < args.value_size) {
            const float sum = sum_of_phases(scores, i, args);
            results[r][k] = folded(results[r][k], sum, rescales);
            if (split) record[i] = sum;
          }
        }
        if (split && id == 0) record[args.value_size] = part.top, record[args.value_size + 1] = part.total;
      }
      BARRIER;
    }
    BARRIER;
  }

  UNROLL
  for (int r = 0; r < QUERIES; ++r) {
    const size_t head = token_of(tile, r) * args.heads + head_of(tile, r);
    UNROLL
    for (int k = 0; k < OWN; ++k) {
      const int i = k * THREADS + id;
      if (!split && r < tile.count && i < args.value_size)
        out[args.out + head * args.value_size + i] = normalized(results[r][k], softmaxes[r]);
    }
  }
}
