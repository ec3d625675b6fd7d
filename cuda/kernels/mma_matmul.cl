// A matmul on the tensor cores. Weights go from memory to registers, and become float16 there.
//
// A lane's own chunk serves as its share of the instruction's columns, and a warp has PAIRS panels of each
// side. With SPLIT (split-K) all warps have the same rows and a slice each in every round, which suits few
// tokens. Otherwise each has its own rows, and they share the input.
#define WARPS (THREADS / 32)
#define SIDE_ROWS ((SPLIT ? 1 : WARPS) * PAIRS * PANEL_ROWS)
#include "half_input.cl"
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
KERNEL mma_matmul(MATMUL_BUFFERS, GLOBAL const uint4* in, GLOBAL const float2* all_scales, ARGS(MatmulArgs)) {
  SHARED uint4 scratch[SPLIT ? THREADS * PAIRS * GROUPS : MAX_OF(4 * STAGE, 2 * BATCH * PITCH)];
  SHARED float2 scales[SPLIT ? THREADS : TOKENS];
  const int id = THREAD, warp = id / LANES, lane = id % LANES, slices = count_slices(args);
  const Job job = FIND_JOB();
  if (job.first >= job.end) return;

  const int own_rows = SPLIT ? 0 : warp * PAIRS * PANEL_ROWS, own_slice = SPLIT ? warp : 0,
            stride = SPLIT ? WARPS : 1;
  const size_t in_step = 4 * args.tokens;
  in += 4 * job.first;
  all_scales += min(job.first + (SPLIT ? lane : id), job.end - 1);
  GLOBAL const uchar* panels[2 * PAIRS];
  Chunk next[2 * PAIRS];
  UNROLL
  for (int p = 0; p < 2 * PAIRS; ++p) {
    panels[p] = panel_at(job, job.sides[p % 2], args, own_rows + p / 2 * PANEL_ROWS);
    next[p] = load_of_two(panels[p], min(own_slice, slices - 1), 0, lane);
    prefetch_slice(panels[p], own_slice, args, lane);
  }
  AWAIT_INPUTS;
#if SPLIT
  float totals[4] = {0}, squares[2] = {0};  // in the end, a thread has one fragment
#else
  float totals[PAIRS][GROUPS][4] = {{{0}}}, squares = 0;
  UNROLL
  for (int i = 0; i < 3; ++i) {
    fill_stage(scratch + i * STAGE, in + i * in_step, id);
    COMMIT_COPIES;
  }
#endif

  UNROLL_BY(1)
  for (int round = 0; round < slices; round += stride) {
    const int slice = round + own_slice;
    const float2 scale = all_scales[min(slice, slices - 1) * padded_tokens(args)];
    float sums[PAIRS][GROUPS][4] = {{{0}}};
    UNROLL
    for (int p = 0; p < 2 * PAIRS; ++p) prefetch_slice(panels[p], slice + stride, args, lane);
    UNROLL_BY(1)
    for (int tile = 2 * slice; tile < 2 * min(slice + 1, slices); ++tile) {
      Chunk chunks[2 * PAIRS];
      HalfScales steps[2 * PAIRS];
#if SPLIT
      uint4 inputs[4][GROUPS];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        UNROLL
        for (int n = 0; n < GROUPS; ++n) inputs[i][n] = in[(4 * tile + i) * in_step + n * LANES + lane];
      }
#else
      if (tile % 2 && id < TOKENS) scales[id] = scale;  // between the first tile's barriers and the second's
#endif
      const int following = tile % 2 == 0 ? tile + 1 : slice + stride < slices ? 2 * (slice + stride) : tile;
      UNROLL
      for (int p = 0; p < 2 * PAIRS; ++p) {
        chunks[p] = next[p];
        steps[p] = half_scales(chunks[p], job.sides[p % 2].f16_scale);
        next[p] = load_chunk(panels[p], following, lane);
      }
      UNROLL
      for (int i = 0; i < 4; ++i) {
        uint2 w[2 * PAIRS][2];
        UNROLL
        for (int p = 0; p < 2 * PAIRS; ++p) {
          UNROLL
          for (int h = 0; h < 2; ++h)
            w[p][h] = half_weights(chunks[p], steps[p], job.sides[p % 2].f16_scale, 2 * i + h);
        }
#if !SPLIT
        WAIT_FOR_COPIES(2);
        BARRIER;
        fill_stage(scratch + (i + 3) % 4 * STAGE, in + min(4 * tile + i + 3, 8 * slices - 1) * in_step, id);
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

#if SPLIT
    BARRIER;
    scales[id] = scale;
    UNROLL
    for (int i = 0; i < PAIRS * GROUPS; ++i) {
      PRIVATE const float* four = sums[i / GROUPS][i % GROUPS];
      scratch[i * THREADS + id] = as_uint4(FLOAT4(four[0], four[1], four[2], four[3]));
    }
    BARRIER;
    UNROLL
    for (int w = 0; w < WARPS; ++w) {
      const float4 sum = as_float4(scratch[warp * THREADS + w * LANES + lane]);
      UNROLL
      for (int e = 0; e < 2 && round + w < slices; ++e) {
        const float2 each = scales[w * LANES + warp % GROUPS * 8 + lane % 4 * 2 + e];
        totals[e] = add_slice(totals[e], e ? sum.y : sum.x, each.x);
        totals[2 + e] = add_slice(totals[2 + e], e ? sum.w : sum.z, each.x);
        squares[e] += each.y;
      }
    }
#else
    squares += scale.y;
    UNROLL
    for (int i = 0; i < PAIRS * GROUPS * 4; ++i) {
      const int r = i / 4 / GROUPS, n = i / 4 % GROUPS, e = i % 4;
      totals[r][n][e] = add_slice(totals[r][n][e], sums[r][n][e], scales[8 * n + lane % 4 * 2 + e % 2].x);
    }
#endif
  }

#if SPLIT
  const int at = warp / GROUPS * PANEL_ROWS + lane / 4;
  UNROLL
  for (int e = 0; e < 2; ++e) {
    write_totals(job, args, job.first + warp % GROUPS * 8 + lane % 4 * 2 + e, at,
                 FLOAT2(totals[e], totals[2 + e]), rms_factor(squares[e], args), biases_at(job, at));
  }
#else
  // A quarter of the tokens at a time goes through shared memory, so that the writes coalesce.
  LOCAL float* results = (LOCAL float*)scratch;
  WAIT_FOR_COPIES(0);
  const int at = id % SIDE_ROWS;
  const float2 biases = biases_at(job, at);
  if (id < TOKENS) scales[id].y = rms_factor(squares, args);
  UNROLL
  for (int quarter = 0; quarter < 4; ++quarter) {
    BARRIER;
    UNROLL
    for (int i = 0; i < PAIRS * BATCH * 4; ++i) {
      const int r = i / 4 / BATCH, n = i / 4 % BATCH, e = i % 4;
      results[(8 * n + lane % 4 * 2 + e % 2) * PITCH + e / 2 * SIDE_ROWS + own_rows + r * PANEL_ROWS +
              lane / 4] = totals[r][quarter * BATCH + n][e];
    }
    BARRIER;
    UNROLL_BY(4)
    for (int t = id / SIDE_ROWS; t < 8 * BATCH; t += THREADS / SIDE_ROWS) {
      const int token = quarter * 8 * BATCH + t;
      write_totals(job, args, job.first + token, at,
                   FLOAT2(results[t * PITCH + at], results[t * PITCH + SIDE_ROWS + at]), scales[token].y,
                   biases);
    }
  }
#endif
}
