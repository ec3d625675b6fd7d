// Mamba-2 between its convolution and its norm: S = decay S + B (d x)ᵀ, and out = (SᵀC + skip x) silu(gate).
//
// A group holds a strip of one head's S in registers, where a thread has one part of a column, and goes
// through a sequence's tokens in order. So a token's bits do not depend on the chunking. No output feeds
// back, so the threads meet only once in CHUNK tokens, to add up their parts.
#include "recurrence_common.cl"

KERNEL scan(GLOBAL float* out, GLOBAL float* states, GLOBAL const int* spans, GLOBAL const float* mixed,
            GLOBAL const float* gates, GLOBAL const float* steps, GLOBAL const float* decays,
            GLOBAL const float* step_biases, GLOBAL const float* skips, ARGS(ScanArgs)) {
  AWAIT_INPUTS;
  SHARED float4 vectors[CHUNK * 2 * PADDED / 4];  // each token's B and C
  SHARED float xs[CHUNK * STRIP], sums[CHUNK * PARTS * STRIP];
  SHARED float2 rates[CHUNK];  // each token's d and decay

  const int id = THREAD, part = id / STRIP, lane = id % STRIP, strips = (args.head_size + STRIP - 1) / STRIP;
  const int head = GROUP_X / strips, column = GROUP_X % strips * STRIP + lane;
  const int inner = args.heads * args.head_size, channels = inner + 2 * args.groups * SIZE;
  const int own = head * args.head_size + column, first_b = inner + head / (args.heads / args.groups) * SIZE;
  GLOBAL const int* span = spans + GROUP_Y * SPAN_INTS;
  GLOBAL const int* afters = spans + span[SPAN_AFTER];
  const int tokens = span[SPAN_TOKENS], rows = span[SPAN_BEFORE] < 0 ? 0 : SIZE;
  states += args.tail_floats + (size_t)GROUP_X * STRIP * SIZE + lane;

  float4 state[QUADS];
  UNROLL
  for (int i = 0; i < QUADS; ++i)
    state[i] = load_rows(states + (size_t)max(span[SPAN_BEFORE], 0) * args.state_floats,
                         4 * (part * QUADS + i), rows);

  for (int first = 0; first < tokens; first += CHUNK) {
    // A thread fetches and finishes the token that has its part's number.
    const int count = min(CHUNK, tokens - first), finishes = part < count && column < args.head_size;
    const size_t row = (size_t)(span[SPAN_ROW] + first);
    for (int i = id; i < count * 2 * PADDED; i += THREADS) {
      const int at = first_b + i / PADDED % 2 * args.groups * SIZE + i % PADDED;
      ((LOCAL float*)vectors)[i] = i % PADDED < SIZE ? mixed[(row + i / (2 * PADDED)) * channels + at] : 0;
    }
    const float x = finishes ? mixed[(row + part) * channels + own] : 0;
    if (part < count) xs[id] = x;
    if (id < count) {
      const float d = softplus(steps[args.step + (row + id) * args.heads + head] + step_biases[head]);
      rates[id] = FLOAT2(d, exp(d * decays[head]));
    }
    BARRIER;
    for (int t = 0; t < count; ++t) {
      LOCAL const float4* b = vectors + t * 2 * (PADDED / 4) + part * QUADS;
      const float change = rates[t].x * xs[t * STRIP + lane], decay = rates[t].y;
      float sum = 0;
      UNROLL
      for (int i = 0; i < QUADS; ++i) {
        state[i] = updated(state[i], decay, b[i], change);
        sum = add_dot(sum, state[i], b[PADDED / 4 + i]);
      }
      sums[t * THREADS + id] = sum;
      if (afters[first + t] >= 0)
        store_part(states + (size_t)afters[first + t] * args.state_floats, state, part);
    }
    BARRIER;
    if (finishes) {
      const size_t at = (row + part) * inner + own;
      const float gate = gates[args.gate + at];
      out[args.out + at] =
          MAD(skips[head], x, sum_of_parts(sums + part * THREADS + lane, STRIP)) * times_sigmoid(gate, gate);
    }
  }
}
