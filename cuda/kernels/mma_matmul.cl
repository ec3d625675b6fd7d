// A matmul on the tensor cores. Weights go from memory to registers, and become float16 there.
//
// The order of a sum's terms is free, so a lane's own chunk serves as its share of the instruction's columns.
// A warp has PAIRS panels of each side. With SPLIT (split-K) all warps have the same rows and a share of the
// tiles, which suits few tokens. Otherwise each has its own rows, and they share the input.
#define WARPS (THREADS / 32)
#define SIDE_ROWS ((SPLIT ? 1 : WARPS) * PAIRS * PANEL_ROWS)
#include "half_weights.cl"

#define GROUPS (TOKENS / 8)
#define STAGE (4 * TOKENS)
#define PITCH (2 * SIDE_ROWS + 4)
#define BATCH (GROUPS / 4)

INLINE void fill_stage(LOCAL uint4* stage, GLOBAL const uint4* in, int id) {
  UNROLL
  for (int i = 0; i < STAGE; i += THREADS) {
    if (STAGE % THREADS == 0 || i + id < STAGE) start_copy(stage + i + id, in + i + id);
  }
}

// The input is padded by TOKENS tokens, whose results are dropped.
KERNEL mma_matmul(MATMUL_BUFFERS, GLOBAL const uint4* in, GLOBAL const float* token_scales,
                  ARGS(MatmulArgs)) {
  SHARED uint4 scratch[SPLIT ? THREADS * PAIRS * GROUPS : MAX_OF(4 * STAGE, 2 * BATCH * PITCH)];
  const int id = THREAD, warp = id / LANES, lane = id % LANES;
  const Job job = FIND_JOB();
  if (job.first >= job.end) return;

  const int own_rows = SPLIT ? 0 : warp * PAIRS * PANEL_ROWS, first_tile = SPLIT ? warp : 0,
            stride = SPLIT ? WARPS : 1;
  const size_t in_step = 4 * args.tokens;
  in += 4 * job.first;
  GLOBAL const uchar* panels[2 * PAIRS];
  Chunk next[2 * PAIRS];
  UNROLL
  for (int p = 0; p < 2 * PAIRS; ++p) {
    panels[p] = panel_at(job, job.sides[p % 2], args, own_rows + p / 2 * PANEL_ROWS);
    next[p] = load_chunk(panels[p], min(first_tile, args.tiles - 1), lane);
  }
  AWAIT_INPUTS;
#if !SPLIT
  UNROLL
  for (int i = 0; i < 3; ++i) {
    fill_stage(scratch + i * STAGE, in + i * in_step, id);
    COMMIT_COPIES;
  }
#endif

  float sums[PAIRS][GROUPS][4] = {{{0}}};
  UNROLL_BY(1)
  for (int tile = first_tile; tile < args.tiles; tile += stride) {
    Chunk chunks[2 * PAIRS];
    HalfScales scales[2 * PAIRS];
#if SPLIT
    uint4 inputs[4][GROUPS];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      UNROLL
      for (int n = 0; n < GROUPS; ++n) inputs[i][n] = in[(4 * tile + i) * in_step + n * LANES + lane];
    }
#endif
    UNROLL
    for (int p = 0; p < 2 * PAIRS; ++p) {
      chunks[p] = next[p];
      scales[p] = half_scales(chunks[p], job.sides[p % 2].f16_scale);
      next[p] = load_chunk(panels[p], tile + stride < args.tiles ? tile + stride : tile, lane);
    }
    UNROLL
    for (int i = 0; i < 4; ++i) {
      uint2 w[2 * PAIRS][2];
      UNROLL
      for (int p = 0; p < 2 * PAIRS; ++p) {
        UNROLL
        for (int h = 0; h < 2; ++h)
          w[p][h] = half_weights(chunks[p], scales[p], job.sides[p % 2].f16_scale, 2 * i + h);
      }
#if !SPLIT
      WAIT_FOR_COPIES(2);
      BARRIER;
      fill_stage(scratch + (i + 3) % 4 * STAGE, in + min(4 * tile + i + 3, 4 * args.tiles - 1) * in_step, id);
      COMMIT_COPIES;
#endif
      UNROLL
      for (int n = 0; n < GROUPS; ++n) {
#if SPLIT
        const uint4 x = inputs[i][n];
#else
        const uint4 x = scratch[i * STAGE + n * LANES + lane];
#endif
        UNROLL
        for (int r = 0; r < PAIRS; ++r)
          MMA(sums[r][n], w[2 * r][0].x, w[2 * r + 1][0].x, w[2 * r][0].y, w[2 * r + 1][0].y, x.x, x.y);
        UNROLL
        for (int r = 0; r < PAIRS; ++r)
          MMA(sums[r][n], w[2 * r][1].x, w[2 * r + 1][1].x, w[2 * r][1].y, w[2 * r + 1][1].y, x.z, x.w);
      }
    }
  }

  const float back[2] = {1 / job.sides[0].f16_scale, 1 / job.sides[1].f16_scale};
#if SPLIT
  UNROLL
  for (int i = 0; i < PAIRS * GROUPS; ++i) {
    PRIVATE const float* four = sums[i / GROUPS][i % GROUPS];
    scratch[i * THREADS + id] = as_uint4(FLOAT4(four[0], four[1], four[2], four[3]));
  }
  BARRIER;
  for (int i = warp; i < PAIRS * GROUPS; i += WARPS) {
    float4 sum = FLOAT4(0, 0, 0, 0);
    UNROLL
    for (int w = 0; w < WARPS; ++w) sum += as_float4(scratch[i * THREADS + w * LANES + lane]);
    const int at = i / GROUPS * PANEL_ROWS + lane / 4;
    UNROLL
    for (int e = 0; e < 2; ++e) {
      const int token = job.first + i % GROUPS * 8 + lane % 4 * 2 + e;
      const float scale = token_scales[min(token, job.end - 1)];
      write_output(job, args, token, at,
                   (e ? sum.y : sum.x) * back[0] * scale + bias_at(job, job.sides[0], at),
                   (e ? sum.w : sum.z) * back[1] * scale + bias_at(job, job.sides[1], at));
    }
  }
#else
  // A quarter of the tokens at a time goes through shared memory, so that the writes coalesce.
  LOCAL float* results = (LOCAL float*)scratch;
  WAIT_FOR_COPIES(0);
  const int at = id % SIDE_ROWS;
  const float biases[2] = {bias_at(job, job.sides[0], at), bias_at(job, job.sides[1], at)};
  UNROLL
  for (int quarter = 0; quarter < 4; ++quarter) {
    BARRIER;
    UNROLL
    for (int i = 0; i < PAIRS * BATCH * 4; ++i) {
      const int r = i / 4 / BATCH, n = i / 4 % BATCH, e = i % 4;
      results[(8 * n + lane % 4 * 2 + e % 2) * PITCH + e / 2 * SIDE_ROWS + own_rows + r * PANEL_ROWS +
              lane / 4] = sums[r][quarter * BATCH + n][e];
    }
    BARRIER;
    UNROLL_BY(4)
    for (int t = id / SIDE_ROWS; t < 8 * BATCH; t += THREADS / SIDE_ROWS) {
      const int token = job.first + quarter * 8 * BATCH + t;
      const float scale = token_scales[min(token, job.end - 1)];
      write_output(job, args, token, at, results[t * PITCH + at] * back[0] * scale + biases[0],
                   results[t * PITCH + SIDE_ROWS + at] * back[1] * scale + biases[1]);
    }
  }
#endif
}
