// Small helpers for floats.
#include "args.h"

// Each word has two float16.
INLINE float4 from_halves(uint low, uint high) {
  return FLOAT4(from_half(low), from_half(low >> 16), from_half(high), from_half(high >> 16));
}

INLINE float add_dot(float sum, float4 a, float4 b) {
  return MAD(a.w, b.w, MAD(a.z, b.z, MAD(a.y, b.y, MAD(a.x, b.x, sum))));
}

INLINE float sum4(float4 a) { return (a.x + a.y) + (a.z + a.w); }

// These pass a NaN on, so that damaged weights end in an error and not in a token.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
INLINE float clamp_abs(float x, float limit) { return x < -limit ? -limit : at_most(x, limit); }

// x sigmoid(z)
INLINE float times_sigmoid(float x, float z) {
  const float e = exp(-fabs(z));
  return (z < 0 ? x * e : x) / (1 + e);
}

// The row of a matmul's input that belongs to a row of its output.
INLINE size_t input_row(GLOBAL const int* routes, MatmulArgs args, int token) {
  token = min(token, args.tokens - 1);
  return (size_t)(args.listed ? routes[token] : token / args.share);
}

// Four numbers from a multiple of 4 on, with zeros past the row's end.
INLINE float4 load4(GLOBAL const float* row, int at, int width) {
  if (at >= width) return FLOAT4(0, 0, 0, 0);
  if (width % 4 == 0) return *(GLOBAL const float4*)(row + at);
  return FLOAT4(row[at], at + 1 < width ? row[at + 1] : 0, at + 2 < width ? row[at + 2] : 0,
                at + 3 < width ? row[at + 3] : 0);
}

INLINE void write_number(GLOBAL float* to, float number, int add) {
  if (add) {
    ADD_TO(*to, number);
  } else {
    *to = number;
  }
}

// The sum and the largest of what the group's THREADS hold. They all call it, with scratch for THREADS + 8.
INLINE float2 sum_and_max(float sum, float most, LOCAL float2* scratch, int id) {
#if PTX
  sum = warp_sum(sum), most = warp_max(most);
  if (THREADS == LANES) return FLOAT2(sum, most);
  BARRIER;
  if (id % LANES == 0) scratch[id / LANES] = FLOAT2(sum, most);
  BARRIER;
  const float2 each = scratch[min(id % LANES, THREADS / LANES - 1)];
  return FLOAT2(warp_sum(id % LANES < THREADS / LANES ? each.x : 0), warp_max(each.y));
#else
  BARRIER;
  scratch[id] = FLOAT2(sum, most);
  BARRIER;
  if (id < 8) {
    for (int i = id + 8; i < THREADS; i += 8) sum += scratch[i].x, most = fmax(most, scratch[i].y);
    scratch[THREADS + id] = FLOAT2(sum, most);
  }
  BARRIER;
  sum = scratch[THREADS].x, most = scratch[THREADS].y;
  for (int i = THREADS + 1; i < THREADS + 8; ++i) sum += scratch[i].x, most = fmax(most, scratch[i].y);
  return FLOAT2(sum, most);
#endif
}

// Of MATVEC_THREADS threads, each has left a sum. This adds those of one row in the slices' order.
INLINE float sum_of_slices(LOCAL const float4* sums, int row) {
  float total = 0;
  UNROLL
  for (int i = 0; i < SLICES / 4; ++i) {
    const float4 four = sums[i * PANEL_ROWS + row];
    total = total + four.x + four.y + four.z + four.w;
  }
  return total;
}

// The factor of an RMS norm that is fused into a matmul, from PANEL_ROWS parts of the sum of squares.
INLINE float input_factor(LOCAL const float* parts, MatmulArgs args) {
  float squares = 0;
  UNROLL
  for (int i = 0; i < PANEL_ROWS; ++i) squares += parts[i];
  return args.normed ? rsqrt(squares / (float)args.cols + args.epsilon) : 1;
}
