// What the kernels of delta nets and Mamba-2 share. Sums over the SIZE rows of a state are always taken in
// the same PARTS, so that a token's bits do not depend on the kernel.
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

// log(1 + e) is 2 atanh(e / (2 + e)), whose series stays accurate for a small e. Metal has no log1p.
INLINE float softplus(float x) {
  const float e = exp(-fabs(x)), z = e / (2 + e);
  float series = 0;
  UNROLL
  for (int n = 15; n > 0; n -= 2) series = MAD(series, z * z, 2.0F / (float)n);
  return MAD(series, z, x < 0 ? 0.0F : x);
}

// Four rows of a strip's column.
INLINE float4 load_rows(GLOBAL const float* column, int row, int rows) {
  return FLOAT4(row < rows ? column[row * STRIP] : 0, row + 1 < rows ? column[(row + 1) * STRIP] : 0,
                row + 2 < rows ? column[(row + 2) * STRIP] : 0,
                row + 3 < rows ? column[(row + 3) * STRIP] : 0);
}

INLINE void store_rows(GLOBAL float* column, int row, float4 four) {
  if (row < SIZE) column[row * STRIP] = four.x;
  if (row + 1 < SIZE) column[(row + 1) * STRIP] = four.y;
  if (row + 2 < SIZE) column[(row + 2) * STRIP] = four.z;
  if (row + 3 < SIZE) column[(row + 3) * STRIP] = four.w;
}

// A thread's part of a strip's column.
INLINE void store_part(GLOBAL float* column, PRIVATE const float4* state, int part) {
  UNROLL
  for (int i = 0; i < QUADS; ++i) store_rows(column, 4 * (part * QUADS + i), state[i]);
}

INLINE float4 updated(float4 s, float decay, float4 k, float change) {
  return FLOAT4(MAD(k.x, change, s.x * decay), MAD(k.y, change, s.y * decay), MAD(k.z, change, s.z * decay),
                MAD(k.w, change, s.w * decay));
}

// One of a head's results, through the head's norm and the gate. `squares` has the parts of the head's sum.
INLINE float normed_and_gated(float y, LOCAL const float* squares, float epsilon, float weight, float bias,
                              float gate) {
  const float scale = rsqrt(MAD(sum_of_parts(squares, 1), 1.0F / SIZE, epsilon));
#if SIGMOID_GATE
  return MAD(y * scale, weight, bias) * times_sigmoid(1, gate);
#else
  return MAD(y * scale, weight, bias) * times_sigmoid(gate, gate);
#endif
}
