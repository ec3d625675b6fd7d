// Sorts the assignments of tokens to experts by expert, in one group. It writes where each expert's
// assignments start, the token of each, and the sorted place of each of the router's choices.
#include "args.h"

KERNEL sort_assignments(GLOBAL int* starts, GLOBAL int* tokens, GLOBAL int* assignments,
                        GLOBAL const int* chosen, ARGS(RouteArgs)) {
  SHARED int counts[1024];
  const int all = args.tokens * args.used;
  for (int e = THREAD; e < args.experts; e += THREADS) {
    int count = 0;
    UNROLL_BY(8)
    for (int i = 0; i < all; ++i) count += chosen[i] == e;
    counts[e] = count;
  }
  BARRIER;
  for (int e = THREAD; e < args.experts; e += THREADS) {
    int next = 0;
    for (int other = 0; other < e; ++other) next += counts[other];
    starts[e] = next;
    UNROLL_BY(8)
    for (int i = 0; i < all; ++i) {
      if (chosen[i] == e) tokens[next] = i / args.used, assignments[i] = next++;
    }
  }
  if (THREAD == 0) starts[args.experts] = all;
}
