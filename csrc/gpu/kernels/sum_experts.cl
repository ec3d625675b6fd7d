// For each token, the weighted sum of its experts' outputs.
#include "args.h"

KERNEL sum_experts(GLOBAL float* out, GLOBAL const float* results, GLOBAL const float* weights,
                   GLOBAL const int* assignments, ARGS(RouteArgs)) {
  const uint index = (uint)GROUP_X * THREADS + THREAD;
  const int token = index / args.width;
  if (token >= args.tokens) return;
  float sum = 0;
  for (int i = token * args.used; i < (token + 1) * args.used; ++i)
    sum = MAD(weights[i],
              results[(size_t)(args.sorted ? assignments[i] : i) * args.width + index % args.width], sum);
  out[args.out + index] = sum;
}
