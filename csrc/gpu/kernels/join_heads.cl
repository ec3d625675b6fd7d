// Puts the products of `linear_heads` in the order of their tokens, each followed by the rest of its head.
#include "args.h"

KERNEL join_heads(GLOBAL float* out, GLOBAL const float* products, GLOBAL const float* in,
                  GLOBAL const int* places, ARGS(JoinArgs)) {
  AWAIT_INPUTS;
  const uint index = (uint)GROUP_X * THREADS + THREAD, width = args.rows + args.rest;
  const uint head = index / width, i = index % width;
  if (head >= (uint)args.heads) return;
  out[args.out + index] = i < (uint)args.rows
                              ? products[(args.sorted ? (uint)places[head] : head) * args.rows + i]
                              : in[args.in + head * (args.cols + args.rest) + args.cols + i - args.rows];
}
