// Flash attention over the paged KV cache, for up to QUERIES queries of one KV head.
//
// A step takes THREADS positions. For the scores a thread has one position, and for the values one unit of
// every PHASES-th position. Several groups may split a long context (split-KV), for `merge` to combine.
#include "kv_cache.cl"

#define PHASES (THREADS / VALUE_UNITS)
#define TEAM 16  // threads that look for a query's largest score

KERNEL attend(GLOBAL float* out, GLOBAL const uchar* cache, GLOBAL const int* metadata,
              GLOBAL const float* queries, GLOBAL const float* slopes, GLOBAL const float* sinks,
              GLOBAL const float* norm, ARGS(AttentionArgs)) {
  SHARED float4 q[QUERIES * MAX_KEY_SIZE / 4];
  SHARED float4 scratch[MAX_OF(QUERIES, 8) * THREADS / 4];
  SHARED float4 tops[QUERIES * TEAM / 4];
  SHARED uint places[THREADS];
  AWAIT_INPUTS;
  LOCAL float* scores = (LOCAL float*)scratch;  // [query][position]
  const int id = THREAD, split = GROUP_Y, unit = id % VALUE_UNITS, phase = id / VALUE_UNITS;
  const Tile tile = find_tile(metadata, args, GROUP_X);
  const HeadOffsets keys = key_offsets(args, tile.kv_head), values = value_offsets(args, tile.kv_head);

  float top[QUERIES], total[QUERIES];
  float4 sums[QUERIES][2];
  UNROLL
  for (int r = 0; r < QUERIES; ++r) {
    const int has_sinks = args.has_sinks && split == 0;
    top[r] = has_sinks ? sinks[head_of(tile, r)] : NO_SCORE, total[r] = has_sinks && id == 0 ? 1 : 0;
    sums[r][0] = sums[r][1] = FLOAT4(0, 0, 0, 0);
  }

  for (int prefix = split == 0 && metadata[token_of(tile, 0) * SLOT_INTS + SLOT_KEPT] != 0; prefix >= 0;
       --prefix) {
    View views[QUERIES];
    UNROLL
    for (int r = 0; r < QUERIES; ++r) views[r] = view_of(metadata, token_of(tile, r), prefix);
    const int all = views[QUERIES - 1].end - views[0].first;
    const int share = prefix ? all : (all + args.splits * THREADS - 1) / (args.splits * THREADS) * THREADS;
    const int first = views[0].first + split * share, end = min(first + share, views[QUERIES - 1].end);

    UNROLL
    for (int r = 0; r < QUERIES; ++r) {
      GLOBAL const float* head = queries + args.queries +
                                 (size_t)(token_of(tile, r) * args.heads + head_of(tile, r)) * args.key_size;
      for (int i = id; i < KEY_SIZE; i += THREADS)
        ((LOCAL float*)q)[r * KEY_SIZE + i] =
            args.scale * HADAMARD_SCALE * rotated(head, norm, metadata + views[r].rope, i, args);
    }
    hadamard((LOCAL float*)q, QUERIES * KEY_SIZE, id, args);

    for (int base = first; base < end; base += THREADS) {
      // Positions past the end read the last one, and weigh nothing.
      const int position = min(base + id, end - 1);
      const uint place =
          metadata[views[0].pages + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
      GLOBAL const uchar* own = cache + (size_t)place * args.position_bytes;
      float score[QUERIES] = {0};
      UNROLL_BY(KEYS_AHEAD)
      for (int u = 0; u < KEY_UNITS; ++u) {
        const uint4 raw = load_unit(own, keys, u, KEY_BITS);
        const float4 low = unit_floats(raw, 0, KEY_BITS), high = unit_floats(raw, 1, KEY_BITS);
        UNROLL
        for (int r = 0; r < QUERIES; ++r)
          score[r] = add_dot(add_dot(score[r], low, q[r * (KEY_SIZE / 4) + 2 * u]), high,
                             q[r * (KEY_SIZE / 4) + 2 * u + 1]);
      }
      places[id] = place;
      UNROLL
      for (int r = 0; r < QUERIES; ++r) {
        if (args.cap != 0) score[r] = soft_cap(score[r], args.cap);
        if (args.has_alibi) score[r] -= slopes[head_of(tile, r)] * (float)(views[r].position - position);
        if (base + id >= min(end, views[r].end) || position < views[r].first) score[r] = -INFINITY;
#if SIMD
        const float most = SIMD_MAX(score[r]);
        if (id % (THREADS / TEAM) == 0) ((LOCAL float*)tops)[r * TEAM + id / (THREADS / TEAM)] = most;
#else
        scores[r * THREADS + id] = score[r];
#endif
      }
#if !SIMD
      BARRIER;
      if (id < QUERIES * TEAM) {
        float most = NO_SCORE;
        UNROLL
        for (int i = 0; i < THREADS; i += TEAM)
          most = fmax(most, scores[id / TEAM * THREADS + i + id % TEAM]);
        ((LOCAL float*)tops)[id] = most;
      }
#endif
      BARRIER;
      UNROLL
      for (int r = 0; r < QUERIES; ++r) {
        LOCAL const float4* team = tops + r * TEAM / 4;
        const float4 four = fmax(fmax(team[0], team[1]), fmax(team[2], team[3]));
        const float most = fmax(top[r], fmax(fmax(four.x, four.y), fmax(four.z, four.w)));
        const float rescale = exp(top[r] - most), weight = exp(score[r] - most);
        top[r] = most, total[r] = MAD(total[r], rescale, weight);
        sums[r][0] *= rescale, sums[r][1] *= rescale;
        scores[id * QUERIES + r] = weight;  // now [position][query]
      }
      BARRIER;
      if (phase < PHASES) {
        UNROLL_BY(KEYS_AHEAD)
        for (int n = 0; n < (THREADS + PHASES - 1) / PHASES; ++n) {
          const int i = n * PHASES + phase;
          if (THREADS % PHASES != 0 && i >= THREADS) break;
          const uint4 raw =
              load_unit(cache + (size_t)places[i] * args.position_bytes, values, unit, VALUE_BITS);
          const float4 low = unit_floats(raw, 0, VALUE_BITS), high = unit_floats(raw, 1, VALUE_BITS);
          UNROLL
          for (int r = 0; r < QUERIES; ++r)
            sums[r][0] += low * scores[i * QUERIES + r], sums[r][1] += high * scores[i * QUERIES + r];
        }
      }
      BARRIER;
    }
    BARRIER;
  }

  UNROLL
  for (int r = 0; r < QUERIES; ++r) scores[r * THREADS + id] = total[r];
  BARRIER;
  if (id < QUERIES * TEAM) {
    float sum = 0;
    UNROLL
    for (int i = 0; i < THREADS; i += TEAM) sum += scores[id / TEAM * THREADS + i + id % TEAM];
    ((LOCAL float*)tops)[id] = sum;
  }
  UNROLL
  for (int r = 0; r < QUERIES; ++r) {
    BARRIER;
    scratch[2 * id] = sums[r][0], scratch[2 * id + 1] = sums[r][1];
    BARRIER;
    LOCAL const float4* team = tops + r * TEAM / 4;
    const float whole = sum4((team[0] + team[1]) + (team[2] + team[3]));
    const size_t head = token_of(tile, r) * args.heads + head_of(tile, r);
    GLOBAL float* to = out + (args.splits == 1 ? args.out + head * args.value_size
                                               : (head * args.splits + split) * (args.value_size + 2));
    for (int i = id; i < args.value_size && r < tile.count; i += THREADS) {
      float sum = 0;
      UNROLL_BY(KEYS_AHEAD)
      for (int p = 0; p < PHASES; ++p) sum += scores[p * VALUE_SIZE + i];
      to[i] = args.splits == 1 ? sum / whole : sum;
    }
    if (args.splits != 1 && id == 0 && r < tile.count)
      to[args.value_size] = top[r], to[args.value_size + 1] = whole;
  }
}
