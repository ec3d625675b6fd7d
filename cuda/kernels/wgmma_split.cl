// A matmul on Hopper's tensor cores for 32 tokens.
//
// A group takes `args.span` blocks of 64 rows. If it has more warpgroups than blocks, those of a block take
// its slices in turn (split-K). The totals lie in shared memory, and a warp adds to them once the warp with
// the slice before has. A stage has one slice of the input, and one more warp does nothing but fill the
// stages.
#define WARPS (THREADS / 32 - 1)
#define SIDE_ROWS (4 * PANEL_ROWS)
#define PENDING 1
#include "wgmma.cl"

#define STAGE_BYTES (2 * INPUT_BYTES + 8 * TOKENS)  // with its scales
#define SLICES_AHEAD 3                              // of a warp's weights, on their way to the L2 cache
#define PITCH (SIDE_ROWS + 2)  // of the totals, which keeps a fragment in different banks

KERNEL wgmma_split(MATMUL_BUFFERS, const uchar* in, const float2* all_scales, ARGS(MatmulArgs)) {
  extern SHARED __align__(128) uint4 stages[];
  SHARED float4 all_totals[WARPS / 4][TOKENS / 2][PITCH];  // of two tokens and both sides
  SHARED size_t barriers[2 * STAGES + WARPS];
  SHARED float factors[TOKENS];
  const uint full = SHARED_ADDRESS(barriers), empty = full + 8 * STAGES, turns = empty + 8 * STAGES;
  // The shuffles tell the compiler that `warp` is the same in all lanes, and that `lane` is worth a register.
  const uint id = THREAD, warp = shuffle_from(id / LANES, 0), lane = shuffle_xor(id % LANES, 0),
             slices = count_slices(args);
  const int first_block = GROUP_X / args.token_tiles * args.span;
  const uint blocks = min(args.span, args.a.blocks + args.b.blocks + args.c.blocks - first_block);
  const uint splits = WARPS / 4 / blocks, split = warp / 4 / blocks, block = warp / 4 % blocks;
  const Job job =
      routed(ROWS_OF(first_block + block), find_route(routes, args, GROUP_X % args.token_tiles), args);
  if (job.first >= job.end) return;
  const int start = job.first / 8 * 8;
  float4(*totals)[PITCH] = all_totals[block];

  const bool multiplies = split < min(splits, slices);
  const uchar* panels[2];
  Chunk chunks[2][2];
  UNROLL
  for (int s = 0; s < 2 && multiplies; ++s) {
    panels[s] = panel_at(job, job.sides[s], args, id / LANES % 4 * PANEL_ROWS);
    UNROLL
    for (int t = 0; t < 2; ++t) chunks[t][s] = load_of_two(panels[s], split, t, lane);
    for (int i = 1; i < SLICES_AHEAD; ++i) prefetch_slice(panels[s], split + i * splits, args, lane);
  }
  for (uint i = warp; i < 2 * STAGES + WARPS && lane == 0; i += WARPS + 1)
    init_barrier(full + 8 * i, i < STAGES ? 1 : i < 2 * STAGES ? 4 * blocks : LANES);
  for (uint i = id; i < blocks * TOKENS / 2 * PITCH; i += THREADS)
    ((float4*)all_totals)[i] = FLOAT4(0, 0, 0, 0);
  BARRIER;

  if (warp == WARPS) {
    AWAIT_INPUTS;
    const uint tokens = (min(job.end - start, TOKENS) + 7) / 8 * 8;
    const size_t tile_bytes = padded_tokens(args) * TOKEN_BYTES;
    in += (size_t)start * TOKEN_BYTES, all_scales += start;
    UNROLL_BY(1)
    for (uint slice = 0; slice < slices && lane == 0; ++slice) {
      const uint stage = slice % STAGES, to = SHARED_ADDRESS(stages) + stage * STAGE_BYTES;
      if (slice >= STAGES) await_phase(empty + 8 * stage, slice / STAGES - 1);
      expect_bytes(full + 8 * stage, tokens * (STAGE_BYTES / TOKENS));
      UNROLL
      for (int t = 0; t < 2; ++t)
        start_bulk_copy(to + t * INPUT_BYTES, in + (2 * slice + t) * tile_bytes, tokens * TOKEN_BYTES,
                        full + 8 * stage);
      start_bulk_copy(to + 2 * INPUT_BYTES, all_scales + slice * padded_tokens(args), 8 * tokens,
                      full + 8 * stage);
    }
    SIMD_BARRIER;
    float squares = 0;
    UNROLL_BY(16)
    for (uint slice = 0; slice < slices * args.normed; ++slice)
      squares += all_scales[slice * padded_tokens(args) + lane].y;
    factors[lane] = rms_factor(squares, args);
  } else if (multiplies) {
    if (split == 0) arrive(turns + 8 * warp);
    const uint next_turn = turns + 8 * ((warp + 4 * blocks) % (4 * blocks * splits));
    float4* own = &totals[lane % 4][warp % 4 * PANEL_ROWS + lane / 4];
    AWAIT_INPUTS;

    float sums[TOKENS / 2] = {0};
    UNROLL_BY(1)
    for (uint slice = split, round = 0; slice < slices; slice += splits, ++round) {
      const uint stage = slice % STAGES;
      await_phase(full + 8 * stage, slice / STAGES);
      UNROLL
      for (int t = 0; t < 2; ++t) {
        const uint input =
            describe_input(SHARED_ADDRESS(stages)) + stage * (STAGE_BYTES / 16) + t * INPUT_BYTES / 16;
        const HalfScales steps[2] = {half_scales(chunks[t][0], job.sides[0].f16_scale),
                                     half_scales(chunks[t][1], job.sides[1].f16_scale)};
        multiply_half(sums, job, chunks[t], steps, input, 2 * t);
        multiply_half(sums, job, chunks[t], steps, input, 2 * t + 1);
      }
      UNROLL
      for (int s = 0; s < 2 && slice + splits < slices; ++s) {
        UNROLL
        for (int t = 0; t < 2; ++t) chunks[t][s] = load_of_two(panels[s], slice + splits, t, lane);
        prefetch_slice(panels[s], slice + SLICES_AHEAD * splits, args, lane);
      }
      // The warps take turns from here on, so all the loads are under way at once.
      float4 scales[TOKENS / 8], before[TOKENS / 8];
      UNROLL
      for (int n = 0; n < TOKENS / 8; ++n)
        scales[n] = as_float4(stages[stage * (STAGE_BYTES / 16) + 2 * INPUT_BYTES / 16 + 4 * n + lane % 4]);
      AWAIT_SUMS;
      await_phase(turns + 8 * warp, round);
      UNROLL
      for (int n = 0; n < TOKENS / 8; ++n) before[n] = own[4 * n * PITCH];
      UNROLL
      for (int n = 0; n < TOKENS / 8; ++n)
        own[4 * n * PITCH] = add_fragment(before[n], sums + 4 * n, scales[n]);
      arrive(next_turn);
      arrive_as_warp(empty + 8 * stage, lane);
    }
  }
  AWAIT_INPUTS;
  BARRIER;

  const float2 biases = biases_at(job, lane);
  UNROLL_BY(2)
  for (int token = 4 * split + warp % 4; token < TOKENS && split < splits; token += 4 * splits) {
    const float4 four = totals[token / 2][lane];
    if (start + token >= job.first)
      write_totals(job, args, start + token, lane,
                   token % 2 ? FLOAT2(four.y, four.w) : FLOAT2(four.x, four.z), factors[token], biases);
  }
}
