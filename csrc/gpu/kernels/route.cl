// Each token's best experts, best first, and their weights. A group has one token.
//
// The experts are ranked within runs of 32, and then the best of all runs are ranked against each other.
#include "args.h"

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

KERNEL route(GLOBAL int* chosen, GLOBAL float* weights, GLOBAL const float* scores,
             GLOBAL const float* scales, ARGS(RouteArgs)) {
  AWAIT_INPUTS;
  SHARED uint keys[MOST_EXPERTS];
  SHARED uint finalist_keys[MOST_EXPERTS];
  SHARED int finalists[MOST_EXPERTS];
  SHARED int best[MOST_EXPERTS];
  const int runs = (args.experts + RUN - 1) / RUN, kept = min(args.used, RUN);
  scores += args.scores + (size_t)GROUP_X * args.experts;
  for (int e = THREAD; e < runs * RUN; e += THREADS) keys[e] = e < args.experts ? key_of(scores[e]) : 0;
  BARRIER;
  for (int e = THREAD; e < runs * RUN; e += THREADS) {
    const int rank = rank_of(keys, e, e / RUN * RUN, RUN), place = e / RUN * kept + rank;
    if (rank < kept) finalists[place] = e, finalist_keys[place] = keys[e];
  }
  BARRIER;
  for (int i = THREAD; i < runs * kept; i += THREADS) best[rank_of(finalist_keys, i, 0, runs * kept)] = i;
  BARRIER;
  for (int rank = THREAD; rank < args.used; rank += THREADS) {
    const float top = score_of(finalist_keys[best[0]]);
    float sum = 0;
    UNROLL_BY(4)
    for (int i = 0; i < args.used; ++i) sum += exp(score_of(finalist_keys[best[i]]) - top);
    const int e = finalists[best[rank]], place = GROUP_X * args.used + rank;
    chosen[place] = e;
    weights[place] = exp(score_of(keys[e]) - top) * ((args.scaled ? scales[e] : 1) / sum);
  }
}
