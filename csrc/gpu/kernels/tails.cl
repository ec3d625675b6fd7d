// A causal convolution's inputs. `in` has those of a sequence's tokens in this pass, and the state `before`
// has the `tail` earlier ones, unless the text is `fresh`.

// A negative token is in the tail.
INLINE float input_at(GLOBAL const float* in, GLOBAL const float* before, int fresh, int token, int channel,
                      int channels, int tail) {
  if (token >= 0) return in[(size_t)token * channels + channel];
  return fresh ? 0 : before[(tail + token) * channels + channel];
}

// Number i of the tail as it is after a token, with its padding.
INLINE float tail_at(GLOBAL const float* in, GLOBAL const float* before, int fresh, int token, int i,
                     int channels, int tail) {
  if (i >= tail * channels) return 0;
  return input_at(in, before, fresh, token + 1 - tail + i / channels, i % channels, channels, tail);
}
