// What the two kernels of a delta net share. Sums over a head of SIZE numbers are always taken in the same
// PARTS, so that a token's bits do not depend on the kernel.
#include "float_math.cl"

#define PARTS 8
#define PADDED ((SIZE + STRIP - 1) / STRIP * STRIP)
#define QUADS (PADDED / PARTS / 4)  // float4s in a part

INLINE float part_of_dot(LOCAL const float4* a, LOCAL const float4* b, int part) {
  float sum = 0;
  UNROLL
  for (int i = 0; i < QUADS; ++i) sum = add_dot(sum, a[i * PARTS + part], b[i * PARTS + part]);
  return sum;
}

INLINE float sum_of_parts(LOCAL const float* parts, int step) {
  return ((parts[0] + parts[step]) + (parts[2 * step] + parts[3 * step])) +
         ((parts[4 * step] + parts[5 * step]) + (parts[6 * step] + parts[7 * step]));
}

// One of a head's results, through the head's norm and the gate. `squares` has the parts of the head's sum.
INLINE float normed_and_gated(float y, LOCAL const float* squares, float epsilon, float weight, float bias,
                              float gate) {
  const float scale = rsqrt(MAD(sum_of_parts(squares, 1), 1.0F / SIZE, epsilon));
  return MAD(y * scale, weight, bias) * times_sigmoid(gate, gate);
}
