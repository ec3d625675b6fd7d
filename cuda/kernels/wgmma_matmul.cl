// A matmul on Hopper's tensor cores, for prompts. Each warp has its own rows. A stage has one tile of the
// input, and the first thread fills it.
#define WARPS (THREADS / 32)
#define SIDE_ROWS (WARPS * PANEL_ROWS)
#include "wgmma.cl"

#define STAGE_BYTES (INPUT_BYTES + 8 * TOKENS)  // with the scales of its slice
#define SLICES_AHEAD 2                          // of weights, on their way to the L2 cache

// Each stage has two barriers: it is full, and it has been read by all warps.
typedef struct {
  uint stages, full, empty;
  const uchar* in;
  const float2* scales;
} Ring;

INLINE void fill_stage(Ring ring, int tile, MatmulArgs args) {
  if (tile >= 2 * count_slices(args)) return;
  const uint stage = tile % STAGES, to = ring.stages + stage * STAGE_BYTES, full = ring.full + 8 * stage;
  if (tile >= STAGES) await_phase(ring.empty + 8 * stage, tile / STAGES - 1);
  expect_bytes(full, STAGE_BYTES);
  start_bulk_copy(to, ring.in + tile * padded_tokens(args) * TOKEN_BYTES, INPUT_BYTES, full);
  start_bulk_copy(to + INPUT_BYTES, ring.scales + tile / 2 * padded_tokens(args), 8 * TOKENS, full);
}

KERNEL wgmma_matmul(MATMUL_BUFFERS, const uchar* in, const float2* all_scales, ARGS(MatmulArgs)) {
  extern SHARED __align__(128) uint4 stages[];
  SHARED size_t barriers[2 * STAGES];
  SHARED float factors[TOKENS];
  const int id = THREAD, warp = (int)shuffle_from(id / LANES, 0), lane = id % LANES,
            slices = count_slices(args);
  const Job job = FIND_JOB();
  if (job.first >= job.end) return;
  const int start = job.first / 8 * 8;

  const Ring ring = {SHARED_ADDRESS(stages), SHARED_ADDRESS(barriers), SHARED_ADDRESS(barriers + STAGES),
                     in + (size_t)start * TOKEN_BYTES, all_scales + start};
  if (warp < STAGES && lane < 2) init_barrier((lane ? ring.empty : ring.full) + 8 * warp, lane ? WARPS : 1);
  const uchar* panels[2];
  Chunk next[2];
  UNROLL
  for (int s = 0; s < 2; ++s) {
    panels[s] = panel_at(job, job.sides[s], args, warp * PANEL_ROWS);
    next[s] = load_chunk(panels[s], 0, lane);
    for (int i = 0; i < SLICES_AHEAD; ++i) prefetch_slice(panels[s], i, args, lane);
  }
  BARRIER;
  AWAIT_INPUTS;
  // A stage is filled again two tiles after its use, so that the first thread seldom waits for other warps.
  for (int tile = 0; tile < STAGES - 2 && id == 0; ++tile) fill_stage(ring, tile, args);

  float sums[TOKENS / 2] = {0}, squares = 0;
  float4 totals[TOKENS / 8] = {};
  UNROLL_BY(1)
  for (int slice = 0; slice < slices; ++slice) {
    UNROLL
    for (int t = 0; t < 2; ++t) {
      const int tile = 2 * slice + t;
      const uint input = describe_input(ring.stages) + tile % STAGES * (STAGE_BYTES / 16);
      Chunk chunks[2];
      HalfScales steps[2];
      UNROLL
      for (int s = 0; s < 2; ++s) {
        chunks[s] = next[s];
        steps[s] = half_scales(chunks[s], job.sides[s].f16_scale);
        next[s] = load_of_two(panels[s], min(slice + t, slices - 1), 1 - t, lane);
      }
      prefetch_slice(panels[t], slice + SLICES_AHEAD, args, lane);
      if (id == 0) fill_stage(ring, tile + STAGES - 2, args);
      SIMD_BARRIER;
      await_phase(ring.full + 8 * (tile % STAGES), tile / STAGES);
      multiply_half(sums, job, chunks, steps, input, 2 * t);
      if (t == 1) arrive_as_warp(ring.empty + 8 * ((tile - 1) % STAGES), lane);
      multiply_half(sums, job, chunks, steps, input, 2 * t + 1);
    }
    AWAIT_SUMS;
    const float2* scales =
        (const float2*)(stages + ((2 * slice + 1) % STAGES * STAGE_BYTES + INPUT_BYTES) / 16);
    squares += scales[id % TOKENS].y;
    UNROLL
    for (int n = 0; n < TOKENS / 8; ++n)
      totals[n] = add_fragment(totals[n], sums + 4 * n, ((const float4*)scales)[4 * n + lane % 4]);
    arrive_as_warp(ring.empty + 8 * ((2 * slice + 1) % STAGES), lane);
  }
  if (id < TOKENS) factors[id] = rms_factor(squares, args);
  BARRIER;

  const int at = warp * PANEL_ROWS + lane / 4;
  const float2 biases = biases_at(job, at);
  UNROLL
  for (int i = 0; i < TOKENS / 4; ++i) {
    const float4 four = totals[i / 2];
    const float2 both = i % 2 ? FLOAT2(four.y, four.w) : FLOAT2(four.x, four.z);
    const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (i >= 2 || start + token >= job.first)
      write_totals(job, args, start + token, at, both, factors[token], biases);
  }
}
