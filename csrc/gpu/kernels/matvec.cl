// A matmul for one token or a few, bound by memory bandwidth. Each warp takes a share of the columns.
// The input may go through an RMS norm on the way.
//
// With SIMD, a warp waits only for itself.
#define SIDE_ROWS (PANELS / 2 * PANEL_ROWS)
#include "matmul_common.cl"

#define WARPS (THREADS / LANES)
#define SUMS (PANELS + 1)  // for each token: the panels', and that of the input's squares

// Between the 32 threads that share a tile.
#if SIMD
#define WARP_BARRIER (SIMD_WIDTH % LANES == 0 ? SIMD_BARRIER : BARRIER)
#else
#define WARP_BARRIER BARRIER
#endif

// `x` has the chunk's columns, in every fourth place, and THREADS places on those of the next token.
INLINE void add_tile(PRIVATE float* sums, PRIVATE const Chunk* chunks, LOCAL const float4* x) {
  Scales scales[PANELS];
  UNROLL
  for (int p = 0; p < PANELS; ++p) scales[p] = scales_of(chunks[p]);
  UNROLL
  for (int j = 0; j < 8; ++j) {
    UNROLL
    for (int p = 0; p < PANELS; ++p) {
      const float4 w = weights(chunks[p], scales[p], j);
      UNROLL
      for (int t = 0; t < TOKENS; ++t)
        sums[t * SUMS + p] = add_dot(sums[t * SUMS + p], w, x[t * THREADS + 4 * j]);
    }
  }
}

KERNEL matvec(MATMUL_BUFFERS, GLOBAL const float* in, GLOBAL const float* norm, ARGS(MatmulArgs)) {
  SHARED float4 scratch[TOKENS * THREADS * MAX_OF(4 * DEPTH, SUMS) / 4];
  SHARED float totals[TOKENS * SUMS * PANEL_ROWS];
  const int id = THREAD, warp = id / LANES, lane = id % LANES;
  const Job job = FIND_JOB();
  const int tiles = job.first < job.end ? args.tiles : 0;

  GLOBAL const uchar* panels[PANELS];
  GLOBAL const float* rows[TOKENS];
  UNROLL
  for (int p = 0; p < PANELS; ++p) panels[p] = panel_at(job, job.sides[p % 2], args, p / 2 * PANEL_ROWS);
  AWAIT_INPUTS;
  UNROLL
  for (int t = 0; t < TOKENS; ++t)
    rows[t] = in + args.in + input_row(routes, args, job.first + t) * args.cols;

  float sums[TOKENS * SUMS] = {0};
  for (int first = 0; first < tiles; first += DEPTH * WARPS) {
    // All loads are under way before the first is needed.
    Chunk chunks[DEPTH][PANELS];
    float4 x[DEPTH][TOKENS], factors[DEPTH];
    UNROLL
    for (int d = 0; d < DEPTH; ++d) {
      const int tile = first + d * WARPS + warp, column = tile * TILE_COLS + 4 * lane;
      UNROLL
      for (int p = 0; p < PANELS; ++p) chunks[d][p] = load_chunk(panels[p], min(tile, args.tiles - 1), lane);
      UNROLL
      for (int t = 0; t < TOKENS; ++t) x[d][t] = load4(rows[t], column, args.cols);
      factors[d] = args.normed ? load4(norm, column, args.cols) : FLOAT4(1, 1, 1, 1);
    }
    UNROLL
    for (int d = 0; d < DEPTH; ++d) {
      UNROLL
      for (int t = 0; t < TOKENS; ++t) {
        sums[t * SUMS + PANELS] = add_dot(sums[t * SUMS + PANELS], x[d][t], x[d][t]);
        scratch[(d * TOKENS + t) * THREADS + warp * LANES + lane % 8 * 4 + lane / 8] = x[d][t] * factors[d];
      }
    }
    WARP_BARRIER;
    UNROLL
    for (int d = 0; d < DEPTH; ++d) {
      if (first + d * WARPS + warp < args.tiles)
        add_tile(sums, chunks[d], scratch + d * TOKENS * THREADS + warp * LANES + lane % 4);
    }
    WARP_BARRIER;
  }

  // A row's sum is in four neighbours among each 32 threads.
#if SIMD
  BARRIER;
#endif
  UNROLL
  for (int i = 0; i < TOKENS * SUMS; ++i) ((LOCAL float*)scratch)[i * THREADS + id] = sums[i];
  BARRIER;
  if (id < TOKENS * SUMS * PANEL_ROWS)
    totals[id] = sum_of_slices(scratch + id / PANEL_ROWS * (THREADS / 4), id % PANEL_ROWS);
  BARRIER;
  if (id < TOKENS * SIDE_ROWS) {
    const int at = id % SIDE_ROWS;
    LOCAL const float* own = totals + id / SIDE_ROWS * SUMS * PANEL_ROWS;
    const float scale = input_factor(own + PANELS * PANEL_ROWS, args);
    own += at / PANEL_ROWS * 2 * PANEL_ROWS + at % PANEL_ROWS;
    write_output(job, args, job.first + id / SIDE_ROWS, at,
                 MAD(own[0], scale, bias_at(job, job.sides[0], at)),
                 MAD(own[PANEL_ROWS], scale, bias_at(job, job.sides[1], at)));
  }
}
