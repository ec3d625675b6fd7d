// A matmul for many tokens, on the 8 by 8 matrices of a SIMD group (Apple7 and later, macOS 11), in
// float32.
//
// 128 threads decode 32 columns of 128 rows at a time. A SIMD group sums a strip: the same 16 rows of both
// sides, for all 32 tokens. If the SIMD groups are fewer than the strips, they go through the columns again.
//
// The order of the sums is that of the other matmuls if the hardware adds a product's terms from first to
// last. Metal does not promise that, so the self-test finds out.
#define SIDE_ROWS 64
#include "matmul_common.cl"

#define STRIP_ROWS 16
#define STRIPS (SIDE_ROWS / STRIP_ROWS)
#define TOKEN_FRAGMENTS (TOKENS / 8)

// The first row of one of a strip's four 8 by 8 fragments.
INLINE int fragment_at(int strip, int index) {
  return index / 2 * SIDE_ROWS + strip * STRIP_ROWS + index % 2 * 8;
}

KERNEL simd_matmul(MATMUL_BUFFERS, GLOBAL const float* in, GLOBAL const float* factors, ARGS(MatmulArgs)) {
  SHARED float w[32 * THREADS];      // [column][row], and in the end [token][row]
  SHARED float4 x[TOKENS * 32 / 4];  // [token][column]
  SHARED float identity[8 * 8];      // Metal's matrices have no addition, so they are multiplied by this
  const int id = THREAD, simd_groups = THREADS / SIMD_WIDTH;
  const Job job = FIND_JOB();

  GLOBAL const uchar* panel = id < SIDE_ROWS ? panel_at(job, job.sides[0], args, id)
                                             : panel_at(job, job.sides[1], args, id - SIDE_ROWS);
  GLOBAL const float* row = in + args.in + input_row(routes, args, job.first + id / 4) * args.cols;
  const int lane = id % PANEL_ROWS * 4, steps = job.first < job.end ? (args.cols + 31) / 32 : 0;
  if (id < 8 * 8) identity[id] = id % 9 == 0 ? 1.0F : 0.0F;
  const metal::simdgroup_float8x8 zeros = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0F);

  for (int first = 0; first < STRIPS; first += simd_groups) {
    const int strip = first + id / SIMD_WIDTH;
    metal::simdgroup_float8x8 sums[TOKEN_FRAGMENTS * 4], totals[TOKEN_FRAGMENTS * 4];
    UNROLL
    for (int i = 0; i < TOKEN_FRAGMENTS * 4; ++i) sums[i] = totals[i] = zeros;

    for (int step = 0, at = 0; step < steps; ++step, at = next_chunk(at, steps)) {
      const Chunk chunk = load_chunk(panel, at / 4, lane + at % 4);
      const Scales scales = scales_of(chunk);
      UNROLL
      for (int j = 0; j < 8; ++j) put_columns(w + 4 * j * THREADS + id, THREADS, weights(chunk, scales, j));
      UNROLL
      for (int i = 0; i < 2; ++i) x[2 * id + i] = load4(row, 32 * at + id % 4 * 8 + 4 * i, args.cols);
      BARRIER;
      if (strip < STRIPS) {
        UNROLL
        for (int k = 0; k < 32; k += 8) {
          metal::simdgroup_float8x8 inputs, fragments[4];
          UNROLL
          for (int s = 0; s < 4; ++s)
            metal::simdgroup_load(fragments[s], w + k * THREADS + fragment_at(strip, s), THREADS);
          UNROLL
          for (int t = 0; t < TOKEN_FRAGMENTS; ++t) {
            metal::simdgroup_load(inputs, (LOCAL const float*)x + t * 8 * 32 + k, 32);
            UNROLL
            for (int s = 0; s < 4; ++s)
              metal::simdgroup_multiply_accumulate(sums[4 * t + s], inputs, fragments[s], sums[4 * t + s]);
          }
        }
        if (ends_slice(at, steps)) {
          metal::simdgroup_float8x8 one;
          metal::simdgroup_load(one, identity, 8);
          UNROLL
          for (int i = 0; i < TOKEN_FRAGMENTS * 4; ++i) {
            metal::simdgroup_multiply_accumulate(totals[i], sums[i], one, totals[i]);
            sums[i] = zeros;
          }
        }
      }
      BARRIER;
    }

    if (strip < STRIPS) {
      UNROLL
      for (int i = 0; i < TOKEN_FRAGMENTS * 4; ++i)
        metal::simdgroup_store(totals[i], w + i / 4 * 8 * THREADS + fragment_at(strip, i % 4), THREADS);
    }
    BARRIER;
    const int at = id % SIDE_ROWS;
    if (at / STRIP_ROWS >= first && at / STRIP_ROWS < first + simd_groups) {
      const float a = bias_at(job, job.sides[0], at), b = bias_at(job, job.sides[1], at);
      UNROLL_BY(1)
      for (int t = id / SIDE_ROWS; t < TOKENS; t += THREADS / SIDE_ROWS) {
        const float factor = factor_at(factors, routes, args, job.first + t);
        write_output(job, args, job.first + t, at, MAD(w[t * THREADS + at], factor, a),
                     MAD(w[t * THREADS + SIDE_ROWS + at], factor, b));
      }
    }
    BARRIER;
  }
}
