// A delta net's norm and gate, in place, with a group for each head of each token.
#include "recurrence_common.cl"

KERNEL delta_gate(GLOBAL float* out, GLOBAL const float* gates, GLOBAL const float* weight,
                  GLOBAL const float* bias, ARGS(DeltaArgs)) {
  AWAIT_INPUTS;
  SHARED float4 head[PADDED / 4];
  SHARED float squares[PARTS];
  const int id = THREAD;
  out += args.out + (size_t)GROUP_X * SIZE;
  gates += args.gate + (size_t)GROUP_X * SIZE;

  for (int i = id; i < PADDED; i += THREADS) ((LOCAL float*)head)[i] = i < SIZE ? out[i] : 0;
  BARRIER;
  if (id < PARTS) squares[id] = part_of_dot(head, head, id);
  BARRIER;
  for (int i = id; i < SIZE; i += THREADS) {
    out[i] = normed_and_gated(((LOCAL float*)head)[i], squares, args.norm_epsilon, weight[i],
                              args.biased ? bias[i] : 0, gates[i]);
  }
}
