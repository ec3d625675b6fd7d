// RMSNorm or LayerNorm, with a group for each run of numbers.
#include "float_math.cl"

KERNEL norm(GLOBAL float* out, GLOBAL const float* in, GLOBAL const float* weight, GLOBAL const float* bias,
            ARGS(NormArgs)) {
  SHARED float2 scratch[THREADS + 8];
  const int id = THREAD;
  if (args.in_place) in = out;
  in += args.in + (size_t)GROUP_X * args.size;
  out += args.out + (size_t)GROUP_X * args.size;
#ifdef RUNS  // of a row, each with weights of its own
  weight += GROUP_X % RUNS * args.size;
  if (args.biased) bias += GROUP_X % RUNS * args.size;
#endif
#if PTX
  if (32 * id < args.size) prefetch_line(weight + 32 * id);
#endif
  AWAIT_INPUTS;

  // A sum of squares is taken again around the mean, or scaled down where it could have overflowed.
  float mean = 0, shrink = 1, squares = 0;
  for (int round = 0, rounds = 1; round < rounds; ++round) {
    const int squared = round != 0 || !args.centered;
    float sum = 0, most = 0;
    UNROLL_BY(4)
    for (int i = id; i < args.size; i += THREADS) {
      const float x = (in[i] - mean) * shrink;
      sum = MAD(x, squared ? x : 1, sum), most = fmax(most, fabs(x));
    }
    const float2 all = sum_and_max(sum, most, scratch, id);
    squares = all.x;
    if (!squared) mean = all.x / (float)args.size, rounds = 2;
    if (round == 0 && all.y > 1e12F) shrink = 8.271806e-25F, rounds = 2;  // 2^-80
  }
  const float scale = rsqrt(squares / (float)args.size + args.epsilon * shrink * shrink);
  UNROLL_BY(4)
  for (int i = id; i < args.size; i += THREADS) {
    const float x = (in[i] - mean) * shrink * scale * weight[i];
    write_number(out + i, args.biased ? x + bias[i] : x, args.add);
  }
}
