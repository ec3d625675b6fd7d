// Each token's best experts, best first, and their weights. A group has one token.
//
// The experts are ranked within runs of 32, and then the best of all runs are ranked against each other.
// The options are the fields of Router. Without them, the weights are a softmax of the best scores.
#include "float_math.cl"

#define RUN 32
#define MOST_EXPERTS 1024

// As integers all scores have an order, NaN too, so every rank is taken once. 0 is below them all.
INLINE uint key_of(float score) {
  const uint bits = AS_UINT(score);
  return bits >> 31 ? 0U - bits : bits | 0x80000000U;
}
INLINE float score_of(uint key) { return AS_FLOAT(key >> 31 ? key & 0x7FFFFFFFU : 0U - key); }

// Among `count` keys from `first` on. Of equal keys, the earlier one ranks higher.
INLINE int rank_of(LOCAL const uint* keys, int own, int first, int count) {
  const uint key = keys[own];
  int rank = 0;
  UNROLL_BY(16)
  for (int other = first; other < first + count; ++other)
    rank += other < own ? keys[other] >= key : keys[other] > key;
  return rank;
}

#ifdef GROUPS
// Gives each expert its weight, and the key of its biased weight. All threads call it.
INLINE void weigh(LOCAL uint* keys, LOCAL float* shares, LOCAL float2* scratch, GLOBAL const float* scores,
                  GLOBAL const float* bias, int experts, int id) {
#if !SIGMOID
  float top = -INFINITY, sum = 0;
  for (int e = id; e < experts; e += THREADS) top = fmax(top, scores[e]);
  top = sum_and_max(0, top, scratch, id).y;
  for (int e = id; e < experts; e += THREADS) sum += exp(scores[e] - top);
  sum = sum_and_max(sum, 0, scratch, id).x;
#endif
  for (int e = id; e < experts; e += THREADS) {
#if SIGMOID
    shares[e] = times_sigmoid(1, scores[e]);
#else
    shares[e] = exp(scores[e] - top) / sum;
#endif
    keys[e] = key_of(BIASED ? shares[e] + bias[e] : shares[e]);
  }
}

// Takes the experts outside the best groups out of the running. All threads call it.
INLINE void drop_worst_groups(LOCAL uint* keys, LOCAL uint* group_keys, int experts, int id) {
  const int size = experts / GROUPS;
  BARRIER;
  for (int group = id; group < GROUPS; group += THREADS) {
    uint best = 0, second = 0;
    for (int e = group * size; e < (group + 1) * size; ++e)
      second = max(second, min(best, keys[e])), best = max(best, keys[e]);
    group_keys[group] = GROUP_BEST == 1 ? best : key_of(score_of(best) + score_of(second));
  }
  BARRIER;
  for (int e = id; e < experts; e += THREADS) {
    if (rank_of(group_keys, e / size, 0, GROUPS) >= USED_GROUPS) keys[e] = key_of(-INFINITY);
  }
}
#endif

KERNEL route(GLOBAL int* chosen, GLOBAL float* weights, GLOBAL const float* scores,
             GLOBAL const float* scales,
#ifdef GROUPS
             GLOBAL const float* bias,
#endif
             ARGS(RouteArgs)) {
  AWAIT_INPUTS;
  SHARED uint keys[MOST_EXPERTS];
  SHARED uint finalist_keys[MOST_EXPERTS];
  SHARED int finalists[MOST_EXPERTS];
  SHARED int best[MOST_EXPERTS];
  const int runs = (args.experts + RUN - 1) / RUN, kept = min(args.used, RUN);
  scores += args.scores + (size_t)GROUP_X * args.experts;
#ifdef GROUPS
  SHARED float shares[MOST_EXPERTS];
  SHARED float2 scratch[THREADS + 8];
  if (args.experts + THREAD < runs * RUN) keys[args.experts + THREAD] = 0;
  weigh(keys, shares, scratch, scores, bias, args.experts, THREAD);
  if (USED_GROUPS < GROUPS) drop_worst_groups(keys, finalist_keys, args.experts, THREAD);
#else
  for (int e = THREAD; e < runs * RUN; e += THREADS) keys[e] = e < args.experts ? key_of(scores[e]) : 0;
#endif
  BARRIER;
  for (int e = THREAD; e < runs * RUN; e += THREADS) {
    const int rank = rank_of(keys, e, e / RUN * RUN, RUN), place = e / RUN * kept + rank;
    if (rank < kept) finalists[place] = e, finalist_keys[place] = keys[e];
  }
  BARRIER;
  for (int i = THREAD; i < runs * kept; i += THREADS) best[rank_of(finalist_keys, i, 0, runs * kept)] = i;
  BARRIER;
  for (int rank = THREAD; rank < args.used; rank += THREADS) {
#ifdef GROUPS
#define SHARE_OF(e) shares[e]
    float sum = NORMALIZED ? 1e-20F : 1;  // sigmoids may all be 0
    for (int i = 0; NORMALIZED && i < args.used; ++i) sum += shares[finalists[best[i]]];
#else
#define SHARE_OF(e) exp(score_of(keys[e]) - top)
    const float top = score_of(finalist_keys[best[0]]);
    float sum = 0;
    UNROLL_BY(4)
    for (int i = 0; i < args.used; ++i) sum += exp(score_of(finalist_keys[best[i]]) - top);
#endif
    const int e = finalists[best[rank]], place = GROUP_X * args.used + rank;
    chosen[place] = e;
    weights[place] = SHARE_OF(e) * ((args.scaled ? scales[e] : 1) / sum);
  }
}
