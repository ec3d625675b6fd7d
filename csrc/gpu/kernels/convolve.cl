// A causal convolution of each channel, and the tails that it leaves in the states. A thread has one number.
#include "float_math.cl"
#include "tails.cl"

KERNEL convolve(GLOBAL float* out, GLOBAL float* states, GLOBAL const int* spans, GLOBAL const float* in,
                GLOBAL const float* filter, GLOBAL const float* bias, ARGS(ConvolveArgs)) {
  AWAIT_INPUTS;
  const int row = GROUP_X, channel = GROUP_Y * THREADS + THREAD, tail = args.taps - 1;
  GLOBAL const int* span = spans + spans[args.owners + row] * SPAN_INTS;
  const int token = row - span[SPAN_ROW], fresh = span[SPAN_BEFORE] < 0,
            after = spans[span[SPAN_AFTER] + token];
  GLOBAL const float* before = states + (size_t)max(span[SPAN_BEFORE], 0) * args.state_floats;
  in += args.in + (size_t)span[SPAN_ROW] * args.channels;
  if (channel >= args.channels) return;

  float x = args.biased ? bias[channel] : 0;
  for (int i = 0; i < args.taps; ++i) {
    x = MAD(input_at(in, before, fresh, token - tail + i, channel, args.channels, tail),
            filter[i * args.channels + channel], x);
  }
  out[args.out + (size_t)row * args.channels + channel] = args.silu ? times_sigmoid(x, x) : x;
  for (int i = channel; after >= 0 && i < args.tail_floats; i += args.channels)
    states[(size_t)after * args.state_floats + i] = tail_at(in, before, fresh, token, i, args.channels, tail);
}
