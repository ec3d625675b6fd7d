// A matmul on the tensor cores for up to 8 tokens, which is bound by memory bandwidth.
//
// A group takes `args.span` pairs of panels. Its warps share out the slices of these, with no barrier between
// them, and leave their sums in shared memory, to be added up at the end. With one token, the group first
// rounds the input itself. Otherwise `mma_input` has done that.
#define SIDE_ROWS PANEL_ROWS
#include "half_input.cl"
#include "half_weights.cl"

#define WARPS (THREADS / LANES)
#define LINE 8  // of the cache, in units of 16 bytes

// A group's tasks are its slices, numbered pair by pair.
typedef struct {
  GLOBAL const uchar* weights;
  LOCAL const size_t* panels;  // as offsets from `weights`, so that the compiler knows them to be global
  uint count, slices, inverse;
  LOCAL const uint4* codebook;
} Tasks;

INLINE uint pair_of_task(Tasks all, uint task) { return task * all.inverse >> 20; }
INLINE uint slice_of_task(Tasks all, uint task) { return task - pair_of_task(all, task) * all.slices; }

// Each of its tiles, of both sides.
INLINE void load_task(PRIVATE Chunk (*chunks)[2], Tasks all, uint task, uint lane) {
  if (task >= all.count) return;
  UNROLL
  for (int i = 0; i < 4; ++i) {
    chunks[i / 2][i % 2] = load_of_two(all.weights + all.panels[2 * pair_of_task(all, task) + i % 2],
                                       slice_of_task(all, task), i / 2, lane);
#if SHARED_CODEBOOK
    chunks[i / 2][i % 2].codebook = all.codebook;
#endif
  }
}

// Memory would stand idle between two kernels. So a warp that has no more to load asks for its share of what
// the next one reads first.
INLINE void prefetch_next(GLOBAL const uchar* weights, MatmulArgs args, uint warp, uint lane) {
  const NextWeights next = args.next;
  const uint share = next.length / (WARPS / 2) / LINE * LINE;
  for (int group = GROUP_X; group < next.groups; group += GROUPS_X) {
    const uint start = (warp % 2 ? next.second : next.first) + group * next.stride + warp / 2 * share;
    for (uint at = start + LINE * lane; at < min(start + share, next.end); at += LINE * LANES)
      prefetch_line(weights + (size_t)at * 16);
  }
}

#if TOKENS == 1
#define INPUTS GLOBAL const float *in, GLOBAL const float *norm
#else
#define INPUTS GLOBAL const uint4 *in, GLOBAL const float2 *all_scales
#endif

KERNEL mma_matvec(MATMUL_BUFFERS, INPUTS, ARGS(MatmulArgs)) {
  SHARED uint4 scratch[MATVEC_SHARED_BYTES / 16];
  SHARED Job jobs[MATVEC_MOST_PAIRS];
  SHARED size_t panels[2 * MATVEC_MOST_PAIRS];
  const int id = THREAD, warp = (uint)id / LANES, lane = (uint)id % LANES;
  const int first_pair = GROUP_X / args.token_tiles * args.span, slices = count_slices(args);
  const int pairs = min(args.span, args.a.blocks + args.b.blocks + args.c.blocks - first_pair);
  const int width = min(args.tokens, TOKENS);  // that `scales` and `sums` have room for
  LOCAL uint4* halves = scratch + SHARED_CODEBOOK / 16;
  LOCAL float2* scales = (LOCAL float2*)(halves + (TOKENS == 1 ? LANES * slices : 0));  // [slice][token]
  LOCAL float2* sums = scales + slices * width;  // [task][token][row], of both sides

  if (id < pairs) {
    const Job job = ROWS_OF(first_pair + id);
    jobs[id] = job;
    UNROLL
    for (int s = 0; s < 2; ++s)
      panels[2 * id + s] = (size_t)panel_at(job, job.sides[s], args, 0) - (size_t)weights_a;
  }
  Tasks all = {weights_a, panels, (uint)(pairs * slices), (uint)slices, (1U << 20) / slices + 1, scratch};
#if TOKENS == 1
  Eight factors = load_norm(norm, warp, args, lane);
#endif
  BARRIER;
  const Route route = find_route(routes, args, GROUP_X % args.token_tiles);
  const int first = route.first, tokens = min(route.end - first, TOKENS);
  if (tokens <= 0) return;
  all.weights += bytes_before(route, args);

  // Weights do not depend on the kernel before, so they can be on their way while it runs.
  Chunk chunks[2][2];
  load_task(chunks, all, warp, lane);
#if SHARED_CODEBOOK
  GLOBAL const uint4* first_panel = (GLOBAL const uint4*)weights_a + args.a.start;
  for (int i = id; i < SHARED_CODEBOOK / 16; i += THREADS)
    scratch[i] = first_panel[(size_t)first_panel->x * (PANEL_HEADER / 16) + i];
#endif
#if TOKENS == 1
  in += args.in + input_row(routes, args, first) * args.cols;
  AWAIT_INPUTS;
  Eight x = load_eight(in, warp, args, lane);
  UNROLL_BY(1)
  for (int slice = warp; slice < slices; slice += WARPS) {
    const Eight next = load_eight(in, slice + WARPS, args, lane);
    float2 scale;
    halves[LANES * slice + lane / 16 * 16 + lane % 4 * 4 + lane / 4 % 4] =
        round_slice(x, factors, args, &scale);
    if (lane == 0) scales[slice] = scale;
    x = next, factors = load_norm(norm, slice + WARPS, args, lane);
  }
  BARRIER;
#else
  AWAIT_INPUTS;
  for (int i = id; i < slices * tokens; i += THREADS)
    scales[i / tokens * width + i % tokens] =
        all_scales[i / tokens * padded_tokens(args) + first + i % tokens];
#endif

  UNROLL_BY(1)
  for (uint task = warp; task < all.count; task += WARPS) {
    const uint slice = slice_of_task(all, task);
    LOCAL const Side* sides = jobs[pair_of_task(all, task)].sides;
    const float factors[2] = {sides[0].f16_scale, sides[1].f16_scale};
#if TOKENS == 1
#define QUARTER(t, i) halves[LANES * slice + 16 * (t) + 4 * (i) + lane % 4]
#else
    uint4 inputs[8];
    UNROLL
    for (int i = 0; i < 8; ++i)
      inputs[i] = in[((size_t)(8 * slice + i) * args.tokens + first) * 4 + min(lane, 4 * tokens - 1)];
#define QUARTER(t, i) inputs[4 * (t) + (i)]
#endif
    float sum[4] = {0};
    UNROLL
    for (int t = 0; t < 2; ++t) {
      const HalfScales steps[2] = {half_scales(chunks[t][0], factors[0]),
                                   half_scales(chunks[t][1], factors[1])};
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint4 x = QUARTER(t, i);
        UNROLL
        for (int h = 0; h < 2; ++h) {
          const uint2 a = half_weights(chunks[t][0], steps[0], factors[0], 2 * i + h),
                      b = half_weights(chunks[t][1], steps[1], factors[1], 2 * i + h);
          MMA(sum, a.x, b.x, a.y, b.y, h ? x.z : x.x, h ? x.w : x.y);
        }
      }
    }
    load_task(chunks, all, task + WARPS, lane);
    UNROLL
    for (int e = 0; e < min(TOKENS, 2); ++e) {
      const int token = 2 * (lane % 4) + e;
      if (token < width) sums[(task * width + token) * PANEL_ROWS + lane / 4] = FLOAT2(sum[e], sum[2 + e]);
    }
  }
  prefetch_next(weights_a, args, warp, lane);
  BARRIER;

  for (int i = id; i < pairs * tokens * PANEL_ROWS; i += THREADS) {
    const int at = i % PANEL_ROWS, token = TOKENS == 1 ? 0 : i / PANEL_ROWS % tokens;
    const int pair = TOKENS == 1 ? i / PANEL_ROWS : i / PANEL_ROWS / tokens;
    const Job job = routed(jobs[pair], route, args);
    const float2 biases = biases_at(job, at);
    float2 totals = FLOAT2(0, 0);
    float squares = 0;
    UNROLL_BY(8)
    for (int slice = 0; slice < slices; ++slice) {
      const float2 scale = scales[slice * width + token],
                   sum = sums[((pair * slices + slice) * width + token) * PANEL_ROWS + at];
      totals = FLOAT2(add_slice(totals.x, sum.x, scale.x), add_slice(totals.y, sum.y, scale.x));
      squares += scale.y;
    }
    write_totals(job, args, first + token, at, totals, rms_factor(squares, args), biases);
  }
}
