// A tiled matmul for many tokens. A group of 128 threads decodes 32 columns of 128 rows at a time, and each
// thread sums 8 rows for 8 of the 64 tokens.
#define SIDE_ROWS 64
#include "matmul_common.cl"

KERNEL matmul(MATMUL_BUFFERS, GLOBAL const float* in, GLOBAL const float* factors, ARGS(MatmulArgs)) {
  SHARED float4 w[32 * THREADS / 4];  // [column][row]
  SHARED float4 x[32 * TOKENS / 4];   // [column][token]
  AWAIT_INPUTS;
  const int id = THREAD, rows = id % 16, tokens = id / 16;
  const Job job = FIND_JOB();

  GLOBAL const uchar* panel = id < SIDE_ROWS ? panel_at(job, job.sides[0], args, id)
                                             : panel_at(job, job.sides[1], args, id - SIDE_ROWS);
  GLOBAL const float* row = in + args.in + input_row(routes, args, job.first + id % TOKENS) * args.cols;
  const int lane = id % PANEL_ROWS * 4, column = id / TOKENS * 16,
            steps = job.first < job.end ? (args.cols + 31) / 32 : 0;

  float4 sums[8][2];
  UNROLL
  for (int t = 0; t < 8; ++t) sums[t][0] = sums[t][1] = FLOAT4(0, 0, 0, 0);
  // `sums` has the slice at hand, and this the earlier ones.
  float4 totals[8][2];
  UNROLL
  for (int t = 0; t < 8; ++t) totals[t][0] = totals[t][1] = FLOAT4(0, 0, 0, 0);
  Chunk chunk = load_chunk(panel, 0, lane);
  float4 inputs[4];
  UNROLL
  for (int i = 0; i < 4; ++i) inputs[i] = load4(row, column + 4 * i, args.cols);

  for (int slice = 0; slice < min(steps, (int)SLICES); ++slice) {
    for (int step = slice; step < steps; step += SLICES) {
      const Scales scales = scales_of(chunk);
      UNROLL
      for (int j = 0; j < 8; ++j)
        put_columns((LOCAL float*)w + 4 * j * THREADS + id, THREADS, weights(chunk, scales, j));
      UNROLL
      for (int i = 0; i < 4; ++i)
        put_columns((LOCAL float*)x + (column + 4 * i) * TOKENS + id % TOKENS, TOKENS, inputs[i]);
      BARRIER;
      const int next = next_chunk(step, steps);
      chunk = load_chunk(panel, next / 4, lane + next % 4);
      UNROLL
      for (int i = 0; i < 4; ++i) inputs[i] = load4(row, 32 * next + column + 4 * i, args.cols);
      UNROLL_BY(8)
      for (int k = 0; k < 32; ++k) {
        const float4 a = w[k * (THREADS / 4) + rows], b = w[k * (THREADS / 4) + SIDE_ROWS / 4 + rows];
        const float4 low = x[k * (TOKENS / 4) + 2 * tokens], high = x[k * (TOKENS / 4) + 2 * tokens + 1];
        const float each[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        UNROLL
        for (int t = 0; t < 8; ++t) sums[t][0] += a * each[t], sums[t][1] += b * each[t];
      }
      BARRIER;
    }
    UNROLL
    for (int i = 0; i < 16; ++i)
      totals[i / 2][i % 2] += sums[i / 2][i % 2], sums[i / 2][i % 2] = FLOAT4(0, 0, 0, 0);
  }

  // The results go through shared memory, so that the writes coalesce and `write_output` is compiled once.
  UNROLL
  for (int half_index = 0; half_index < 2; ++half_index) {
    UNROLL
    for (int t = 0; t < 4; ++t) {
      UNROLL
      for (int s = 0; s < 2; ++s) w[((tokens * 4 + t) * 2 + s) * 16 + rows] = totals[4 * half_index + t][s];
    }
    BARRIER;
    const int at = id % SIDE_ROWS;
    const float first = bias_at(job, job.sides[0], at), second = bias_at(job, job.sides[1], at);
    UNROLL_BY(1)
    for (int t = id / SIDE_ROWS; t < 32; t += 2) {
      LOCAL const float* pair = (LOCAL const float*)w + t * 2 * SIDE_ROWS + at;
      const int token = job.first + t / 4 * 8 + 4 * half_index + t % 4;
      const float factor = factor_at(factors, routes, args, token);
      write_output(job, args, token, at, MAD(pair[0], factor, first), MAD(pair[SIDE_ROWS], factor, second));
    }
    BARRIER;
  }
}
