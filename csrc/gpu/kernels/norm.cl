// RMSNorm or LayerNorm, with a group for each run of numbers.
#include "float_math.cl"

KERNEL norm(GLOBAL float* out, GLOBAL const float* in, GLOBAL const float* weight, GLOBAL const float* bias,
            ARGS(NormArgs)) {
  SHARED float2 scratch[THREADS + 8];
  AWAIT_INPUTS;
  const int id = THREAD;
  if (args.in_place) in = out;
  in += args.in + (size_t)GROUP_X * args.size;
  out += args.out + (size_t)GROUP_X * args.size;
#ifdef RUNS  // of a row, each with weights of its own
  weight += GROUP_X % RUNS * args.size;
  if (args.biased) bias += GROUP_X % RUNS * args.size;
#endif

  float sum = 0, most = 0;
  for (int i = id; i < args.size; i += THREADS) sum += in[i], most = fmax(most, fabs(in[i]));
  const float2 all = sum_and_max(sum, most, scratch, id);
  const float mean = args.centered ? all.x / (float)args.size : 0;
  const float shrink = all.y > 1e12F ? 8.271806e-25F : 1;  // 2^-80, or the squares could overflow

  float squares = 0;
  for (int i = id; i < args.size; i += THREADS) {
    const float x = (in[i] - mean) * shrink;
    squares = MAD(x, x, squares);
  }
  const float scale =
      rsqrt(sum_and_max(squares, 0, scratch, id).x / (float)args.size + args.epsilon * shrink * shrink);
  for (int i = id; i < args.size; i += THREADS) {
    const float x = (in[i] - mean) * shrink * scale * weight[i];
    write_number(out + i, args.biased ? x + bias[i] : x, args.add);
  }
}
