// For each token, the weighted sum of its experts' outputs, in the order of their scores.
#include "args.h"

#define AHEAD 8  // loads in flight

KERNEL sum_experts(GLOBAL float* out, GLOBAL const float* results, GLOBAL const float* weights,
                   GLOBAL const int* places, ARGS(RouteArgs)) {
  AWAIT_INPUTS;
  const uint index = (uint)GROUP_X * THREADS + THREAD;
  const int token = index / args.width, end = (token + 1) * args.used;
  if (token >= args.tokens) return;
  const float old = args.add ? out[args.out + index] : 0;
  float sum = 0;
  for (int first = token * args.used; first < end; first += AHEAD) {
    float factors[AHEAD], terms[AHEAD];
    UNROLL
    for (int d = 0; d < AHEAD; ++d) {
      const int i = min(first + d, end - 1);
      factors[d] = weights[i];
      terms[d] = results[(size_t)(args.sorted ? places[i] : i) * args.width + index % args.width];
    }
    UNROLL
    for (int d = 0; d < AHEAD; ++d) sum = first + d < end ? MAD(factors[d], terms[d], sum) : sum;
  }
  out[args.out + index] = old + sum;
}
