// A matmul's input times the weights of an RMS norm, and apart from it the norm's factor, for the kernels
// that take many tokens. A group has one token, and sums its squares in the same order as `matvec`.
#include "float_math.cl"

KERNEL norm_input(GLOBAL float* out, GLOBAL float* factors, GLOBAL const float* in, GLOBAL const float* norm,
                  ARGS(MatmulArgs)) {
  SHARED float4 sums[THREADS / 4];
  SHARED float parts[PANEL_ROWS];
  AWAIT_INPUTS;
  const int id = THREAD;
  in += args.in + (size_t)GROUP_X * args.cols;
  out += (size_t)GROUP_X * args.cols;
  for (int i = id; i < args.cols; i += THREADS) out[i] = in[i] * norm[i];
  float squares = 0;
  for (int at = 4 * id; at < args.cols; at += 4 * THREADS) {
    const float4 x = load4(in, at, args.cols);
    squares = add_dot(squares, x, x);
  }
  ((LOCAL float*)sums)[id] = squares;
  BARRIER;
  if (id < PANEL_ROWS) parts[id] = sum_of_slices(sums, id);
  BARRIER;
  if (id == 0) factors[GROUP_X] = input_factor(parts, args);
}
