// Sorts the assignments of tokens to experts by expert, and then by token. A group has one expert, and
// each thread a run of the assignments. It writes `routes` as ROUTE_SORTED has it, and the sorted place of
// each of the router's choices.
#include "args.h"

#define FAN 16  // the counts are summed in two levels

KERNEL sort_assignments(GLOBAL int* routes, GLOBAL int* places, GLOBAL const int* chosen, ARGS(RouteArgs)) {
  AWAIT_INPUTS;
  // Of the assignments to earlier experts and to this one: each thread's count, then that of each FAN
  // threads.
  SHARED int earlier[THREADS + THREADS / FAN];
  SHARED int own[THREADS + THREADS / FAN];
  const int id = THREAD, expert = GROUP_X, all = args.tokens * args.used;
  const int run = (all + THREADS - 1) / THREADS, from = min(id * run, all), to = min(from + run, all);
  int below = 0, equal = 0;
  UNROLL_BY(8)
  for (int i = from; i < to; ++i) below += chosen[i] < expert, equal += chosen[i] == expert;
  earlier[id] = below, own[id] = equal;
  BARRIER;
  if (id < THREADS / FAN) {
    below = equal = 0;
    for (int i = id * FAN; i < (id + 1) * FAN; ++i) below += earlier[i], equal += own[i];
    earlier[THREADS + id] = below, own[THREADS + id] = equal;
  }
  BARRIER;
  int first = 0, count = 0, before = 0;
  for (int i = 0; i < THREADS / FAN; ++i) {
    first += earlier[THREADS + i], count += own[THREADS + i];
    before += i < id / FAN ? own[THREADS + i] : 0;
  }
  for (int i = id / FAN * FAN; i < id; ++i) before += own[i];
  for (int i = from, next = first + before, end = next + own[id]; next < end; ++i) {
    if (chosen[i] == expert) routes[next] = i / args.used, places[i] = next++;
  }

  // An expert's tiles start at first / tile + expert. That leaves each enough, and at most one empty.
  const int start = first / args.tile, tiles = (first + count) / args.tile - start + 1;
  for (int i = id; i < tiles; i += THREADS) {
    GLOBAL int* tile = routes + all + (start + expert + i) * ROUTE_INTS;
    tile[ROUTE_EXPERT] = expert, tile[ROUTE_FIRST] = first + i * args.tile, tile[ROUTE_END] = first + count;
  }
}
