// Flash attention over the paged KV cache, for up to QUERIES queries of one KV head.
//
// A step takes THREADS positions. For the scores a thread has one position, and for the values one unit of
// every PHASES-th position. With LATENT, the start of each query multiplies the values. With SPARSE, a tile
// has one token, whose views count its `picks` in place of positions.
#include "kv_cache.cl"

#ifndef LATENT
#define LATENT 0
#endif

#define PHASES (THREADS / VALUE_UNITS)
#define TEAM 16  // threads that look for a query's largest score

// A group's shared memory, which a kernel declares and passes on. `q` has the parts of the queries that
// multiply the keys, and then any that multiply the values.
#define DECLARE_MEMORY                                                     \
  SHARED float4 q[QUERIES * (MAX_KEY_SIZE + LATENT * MAX_VALUE_SIZE) / 4]; \
  SHARED float4 scratch[MAX_OF(QUERIES, 8) * THREADS / 4];                 \
  SHARED float4 tops[QUERIES * TEAM / 4];                                  \
  SHARED uint places[THREADS]

// For each query: its largest score so far, and this thread's share of its total weight and of its sums.
typedef struct {
  float top[QUERIES], total[QUERIES];
  float4 sums[QUERIES][2];
} Online;

// All threads call this function, and each of those below that has a barrier.
INLINE void load_queries(LOCAL float* q, GLOBAL const float* queries, GLOBAL const float* norm,
                         GLOBAL const int* metadata, PRIVATE const View* views, Tile tile, int id,
                         AttentionArgs args) {
  const int leading = LATENT ? args.value_size : 0;
  UNROLL
  for (int r = 0; r < QUERIES; ++r) {
    GLOBAL const float* head =
        queries + args.queries +
        (size_t)(token_of(tile, r) * args.heads + head_of(tile, r)) * (leading + args.key_size);
    for (int i = id; i < KEY_SIZE; i += THREADS)
      q[r * KEY_SIZE + i] =
          args.scale * HADAMARD_SCALE * rotated(head + leading, norm, metadata + views[r].rope, i, args);
    for (int i = id; LATENT && i < VALUE_SIZE; i += THREADS)
      q[QUERIES * KEY_SIZE + r * VALUE_SIZE + i] = i < leading ? args.scale * head[i] : 0;
  }
  hadamard(q, QUERIES * KEY_SIZE, id, args);
}

// Adds the products of the queries with one position's key or value.
INLINE void add_scores(PRIVATE float* score, LOCAL const float4* q, GLOBAL const uchar* position,
                       HeadOffsets offsets, int size, int bits) {
  UNROLL_BY(KEYS_AHEAD)
  for (int u = 0; u < size / 8; ++u) {
    const uint4 raw = load_unit(position, offsets, u, bits);
    const float4 low = unit_floats(raw, 0, bits), high = unit_floats(raw, 1, bits);
    UNROLL
    for (int r = 0; r < QUERIES; ++r)
      score[r] =
          add_dot(add_dot(score[r], low, q[r * (size / 4) + 2 * u]), high, q[r * (size / 4) + 2 * u + 1]);
  }
}

// The step that starts at `base`, for the positions from `first` to `end`. A query that sees none of them
// keeps its bits.
INLINE void attend_step(PRIVATE Online* online, LOCAL const float4* q, LOCAL float* scores,
                        LOCAL float4* tops, LOCAL uint* places, GLOBAL const uchar* cache,
                        GLOBAL const int* metadata, GLOBAL const float* slopes, GLOBAL const int* picks,
                        PRIVATE const View* views, Tile tile, int base, int first, int end, int id,
                        AttentionArgs args) {
  const int unit = id % VALUE_UNITS, phase = id / VALUE_UNITS;
  const HeadOffsets keys = key_offsets(args, tile.kv_head), values = value_offsets(args, tile.kv_head);
  // Positions outside the range read the nearest one, and weigh nothing.
#if SPARSE
  const int pick = picks[min(base + id, end - 1)], hidden = pick < 0, position = hidden ? ~pick : pick;
#else
  const int position = max(first, min(base + id, end - 1)), hidden = base + id < first;
#endif
  const uint place = metadata[views[0].pages + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
  GLOBAL const uchar* own = cache + (size_t)place * args.position_bytes;
  float score[QUERIES] = {0};
  add_scores(score, q, own, keys, KEY_SIZE, KEY_BITS);
  if (LATENT) add_scores(score, q + QUERIES * (KEY_SIZE / 4), own, values, VALUE_SIZE, VALUE_BITS);
  places[id] = place;
  UNROLL
  for (int r = 0; r < QUERIES; ++r) {
    if (args.cap != 0) score[r] = soft_cap(score[r], args.cap);
    if (args.has_alibi) score[r] -= slopes[head_of(tile, r)] * (float)(views[r].position - position);
    if (hidden || base + id >= min(end, views[r].end) || position < views[r].first) score[r] = -INFINITY;
#if SIMD
    const float most = SIMD_MAX(score[r]);
    if (id % (THREADS / TEAM) == 0) ((LOCAL float*)tops)[r * TEAM + id / (THREADS / TEAM)] = most;
#else
    scores[r * THREADS + id] = score[r];  // [query][position]
#endif
  }
#if !SIMD
  BARRIER;
  if (id < QUERIES * TEAM) {
    float most = NO_SCORE;
    UNROLL
    for (int i = 0; i < THREADS; i += TEAM) most = fmax(most, scores[id / TEAM * THREADS + i + id % TEAM]);
    ((LOCAL float*)tops)[id] = most;
  }
#endif
  BARRIER;
  UNROLL
  for (int r = 0; r < QUERIES; ++r) {
    LOCAL const float4* team = tops + r * TEAM / 4;
    const float4 four = fmax(fmax(team[0], team[1]), fmax(team[2], team[3]));
    const float most = fmax(online->top[r], fmax(fmax(four.x, four.y), fmax(four.z, four.w)));
    const float rescale = exp(online->top[r] - most), weight = exp(score[r] - most);
    online->top[r] = most, online->total[r] = MAD(online->total[r], rescale, weight);
    online->sums[r][0] *= rescale, online->sums[r][1] *= rescale;
    scores[id * QUERIES + r] = weight;  // now [position][query]
  }
  BARRIER;
  if (phase < PHASES) {
    UNROLL_BY(KEYS_AHEAD)
    for (int n = 0; n < (THREADS + PHASES - 1) / PHASES; ++n) {
      const int i = n * PHASES + phase;
      if (THREADS % PHASES != 0 && i >= THREADS) break;
      const uint4 raw = load_unit(cache + (size_t)places[i] * args.position_bytes, values, unit, VALUE_BITS);
      const float4 low = unit_floats(raw, 0, VALUE_BITS), high = unit_floats(raw, 1, VALUE_BITS);
      UNROLL
      for (int r = 0; r < QUERIES; ++r)
        online->sums[r][0] += low * scores[i * QUERIES + r],
            online->sums[r][1] += high * scores[i * QUERIES + r];
    }
  }
  BARRIER;
}

// Leaves each query's total weight in `tops`, in TEAM parts, which the next barrier publishes.
INLINE void share_totals(LOCAL float* tops, LOCAL float* scratch, PRIVATE const Online* online, int id) {
  UNROLL
  for (int r = 0; r < QUERIES; ++r) scratch[r * THREADS + id] = online->total[r];
  BARRIER;
  if (id < QUERIES * TEAM) {
    float sum = 0;
    UNROLL
    for (int i = 0; i < THREADS; i += TEAM) sum += scratch[id / TEAM * THREADS + i + id % TEAM];
    tops[id] = sum;
  }
}

// Leaves one query's sums for `sum_of_phases`, and returns its total weight.
INLINE float share_sums(LOCAL float4* scratch, LOCAL const float4* tops, PRIVATE const Online* online, int r,
                        int id) {
  BARRIER;
  scratch[2 * id] = online->sums[r][0], scratch[2 * id + 1] = online->sums[r][1];
  BARRIER;
  LOCAL const float4* team = tops + r * TEAM / 4;
  return sum4((team[0] + team[1]) + (team[2] + team[3]));
}

INLINE float sum_of_phases(LOCAL const float* scratch, int i, AttentionArgs args) {
  float sum = 0;
  UNROLL_BY(KEYS_AHEAD)
  for (int p = 0; p < PHASES; ++p) sum += scratch[p * VALUE_SIZE + i];
  return sum;
}
