// Picks the runs of each row of logits that have the largest ones (sample/shortlist.h). A group has one run.
// A first launch finds each run's largest logit, and a second ranks them.
#include "float_math.cl"

#define EACH (LOGIT_RUN / THREADS)

KERNEL shortlist(GLOBAL float* out, GLOBAL float* tops, GLOBAL const float* logits, ARGS(ShortlistArgs)) {
  SHARED float2 scratch[THREADS + 8];
  const int id = THREAD, run = GROUP_X, runs = (args.width + LOGIT_RUN - 1) / LOGIT_RUN;
  logits += args.logits + (size_t)GROUP_Y * args.width;
  tops += GROUP_Y * runs;
  AWAIT_INPUTS;
  float own[EACH], top = -INFINITY, better = 0;
  UNROLL
  for (int i = 0; i < EACH; ++i) {
    const int at = run * LOGIT_RUN + i * THREADS + id;
    own[i] = at < args.width ? logits[at] : -INFINITY;
    top = fmax(top, own[i] < INFINITY ? own[i] : INFINITY);  // a NaN must reach the host
  }
  const float rival = args.listed != 0 ? tops[run] : 0;
  UNROLL_BY(16)
  for (int other = id; other < (args.listed != 0 ? runs : 0); other += THREADS)
    better += (other < run ? tops[other] >= rival : tops[other] > rival) ? 1 : 0;
  const float2 all = sum_and_max(better, top, scratch, id);

  const int rank = (int)all.x;
  if (args.listed == 0 && id == 0) tops[run] = all.y;
  if (rank < args.listed) {
    out += (size_t)(GROUP_Y * args.listed + rank) * (1 + LOGIT_RUN);
    if (id == 0) out[0] = (float)run;
    UNROLL
    for (int i = 0; i < EACH; ++i) out[1 + i * THREADS + id] = own[i];
  }
}
