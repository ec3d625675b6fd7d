// Attention on NVIDIA's GPUs where the tensor cores do not serve, as for heads larger than 256. Several
// groups may share out a long context evenly (split-KV), for `merge` to combine.
#include "attend_steps.cl"

KERNEL split_attend(GLOBAL float* out, GLOBAL const uchar* cache, GLOBAL const int* metadata,
                    GLOBAL const float* queries, GLOBAL const float* slopes, GLOBAL const float* sinks,
                    GLOBAL const float* norm, ARGS(AttentionArgs)) {
  DECLARE_MEMORY;
  AWAIT_INPUTS;
  LOCAL float* scores = (LOCAL float*)scratch;
  const int id = THREAD, split = GROUP_Y;
  const Tile tile = find_tile(metadata, args, GROUP_X);

  Online online;
  UNROLL
  for (int r = 0; r < QUERIES; ++r) {
    const int has_sinks = args.has_sinks && split == 0;
    online.top[r] = has_sinks ? sinks[head_of(tile, r)] : NO_SCORE,
    online.total[r] = has_sinks && id == 0 ? 1 : 0;
    online.sums[r][0] = online.sums[r][1] = FLOAT4(0, 0, 0, 0);
  }

  for (int prefix = split == 0 && metadata[token_of(tile, 0) * SLOT_INTS + SLOT_KEPT] != 0; prefix >= 0;
       --prefix) {
    View views[QUERIES];
    UNROLL
    for (int r = 0; r < QUERIES; ++r) views[r] = view_of(metadata, token_of(tile, r), prefix);
    const int all = views[QUERIES - 1].end - views[0].first;
    const int share = prefix ? all : (all + args.splits * THREADS - 1) / (args.splits * THREADS) * THREADS;
    const int first = views[0].first + split * share, end = min(first + share, views[QUERIES - 1].end);
    load_queries((LOCAL float*)q, queries, norm, metadata, views, tile, id, args);
    for (int base = first; base < end; base += THREADS)
      attend_step(&online, q, scores, tops, places, cache, metadata, slopes, metadata, views, tile, base,
                  first, end, id, args);
    BARRIER;
  }

  share_totals((LOCAL float*)tops, scores, &online, id);
  UNROLL
  for (int r = 0; r < QUERIES; ++r) {
    const float whole = share_sums(scratch, tops, &online, r, id);
    const size_t head = token_of(tile, r) * args.heads + head_of(tile, r);
    GLOBAL float* to = out + (args.splits == 1 ? args.out + head * args.value_size
                                               : (head * args.splits + split) * (args.value_size + 2));
    for (int i = id; i < args.value_size && r < tile.count; i += THREADS) {
      const float sum = sum_of_phases(scores, i, args);
      to[i] = args.splits == 1 ? sum / whole : sum;
    }
    if (args.splits != 1 && id == 0 && r < tile.count)
      to[args.value_size] = online.top[r], to[args.value_size + 1] = whole;
  }
}
