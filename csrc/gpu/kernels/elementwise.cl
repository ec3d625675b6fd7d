// Copies, sums and activation functions.
#include "float_math.cl"

// With formula 7.1.26 of Abramowitz and Stegun, since not every device has erf.
INLINE float exact_gelu(float x) {
  const float t = 1 / MAD(fabs(x), 0.3275911F * 0.70710678F, 1.0F);
  const float series =
      (((1.061405429F * t - 1.453152027F) * t + 1.421413741F) * t - 0.284496736F) * t + 0.254829592F;
  const float tail = 0.5F * t * series * exp(-0.5F * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

INLINE float activation(int kind, float c, float x) {
  switch (kind) {
    case ACTIVATION_SCALE:
      return c * x;
    case ACTIVATION_CLAMP:
      return clamp_abs(x, c);
    case ACTIVATION_CAP:
      return c * tanh(clamp_abs(x / c, 20));
    case ACTIVATION_SIGMOID:
      return times_sigmoid(1, x);
    case ACTIVATION_SILU:
      return times_sigmoid(x, x);
    case ACTIVATION_GELU:  // as a matmul's fused gate rounds it
      return times_sigmoid(x, x * MAD(0.071354816F * x, x, 1.5957691F));
    case ACTIVATION_EXACT_GELU:
      return exact_gelu(x);
    case ACTIVATION_RELU_SQUARED:
      return x < 0 ? 0 : x * x;
    default:
      return times_sigmoid(at_most(x, c), 1.702F * at_most(x, c));
  }
}

KERNEL elementwise(GLOBAL float* out, GLOBAL const float* in, GLOBAL const int* list, ARGS(ElementwiseArgs)) {
  AWAIT_INPUTS;
  const uint index = (uint)GROUP_X * THREADS + THREAD, row = index / args.width, i = index % args.width;
  if (row >= (uint)args.count) return;
  if (args.in_place) in = out;
  const float x =
      activation(args.activation, args.c,
                 in[args.in + (args.listed ? (uint)list[row] : row) * args.row_step + i * args.step]);
  out += args.out + index;
  if (args.op == OP_MULTIPLY) {
    *out = x * (args.activation == ACTIVATION_CLAMPED_SILU ? clamp_abs(*out, args.c) + 1 : *out);
  } else {
    *out = args.op == OP_ADD ? *out + x : x;
  }
}
