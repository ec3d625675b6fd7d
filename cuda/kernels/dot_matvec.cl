// A matmul for one token, with NVIDIA's byte dot products. It is bound by memory bandwidth.
//
// There are about two groups for each multiprocessor, and each takes `args.span` pairs of panels. It rounds
// the input to 8 bits once, into shared memory. Its warps then share out slices of two tiles of one pair,
// with no barrier between them, and the slices' sums are added up in order at the end.
#define TOKENS 1
#define SIDE_ROWS PANEL_ROWS
#include "matmul_common.cl"

#define WARPS (THREADS / LANES)

// What a chunk of the input has beside its bytes.
typedef struct {
  float step;
  int totals[PARTS];
} InputScale;

// `x` is this lane's four of a tile's columns. Eight lanes make up a chunk.
INLINE void round_input(LOCAL uint* bytes, LOCAL InputScale* scales, float4 x, int lane) {
  uint largest = abs_max_bits(x);
  UNROLL
  for (int apart = 1; apart < 8; apart *= 2) largest = max(largest, shuffle_xor(largest, apart));
  const float step = AS_FLOAT(max(largest, 0x06000000U)) * (1.0F / 127);
  const uint own = round_to_bytes(x * native_recip(step));
  int total = dot_bytes(0x01010101U, own, 0);
  UNROLL
  for (int apart = 1; apart < 8 / PARTS; apart *= 2) total += (int)shuffle_xor((uint)total, apart);
  bytes[lane] = own;
  if (lane % 8 == 0) scales[lane / 8].step = step;
  if (lane % (8 / PARTS) == 0) scales[lane / 8].totals[lane % 8 * PARTS / 8] = total;
}

INLINE float chunk_dot(Chunk chunk, PRIVATE const uint* inputs, InputScale input) {
  const Scales s = scales_of(chunk);
  float sum = 0;
  UNROLL
  for (int part = 0; part < PARTS; ++part) {
    int whole = -ZERO * input.totals[part];
#if BITS == 4 && !INDEX_BITS && !defined(LEVELS)
    int upper = 0;  // the high nibbles stay in place, which saves their shifts
    UNROLL
    for (int i = part * 4 / PARTS; i < (part + 1) * 4 / PARTS; ++i) {
      whole = dot_bytes(chunk.words[i] & 0x0F0F0F0FU, inputs[2 * i], whole);
      upper = dot_bytes(chunk.words[i] & 0xF0F0F0F0U, inputs[2 * i + 1], upper);
    }
    whole += upper >> 4;
#else
    UNROLL
    for (int j = part * 8 / PARTS; j < (part + 1) * 8 / PARTS; ++j)
      whole = dot_bytes(four_codes(chunk, j), inputs[j], whole);
#endif
    sum = MAD(s.scale[part], (float)whole, sum);
    if (MINS) sum = MAD(s.min[part], (float)input.totals[part], sum);
  }
  return sum;
}

// Slices are numbered pair by pair. One that lacks its second tile reads the first again, times zeros.
typedef struct {
  GLOBAL const uchar* weights;
  LOCAL const size_t* panels;  // as offsets from `weights`, so that the compiler knows them to be global
  uint count, per_pair, inverse, last_tile;
} Slices;

INLINE uint pair_of_slice(Slices all, uint slice) { return slice * all.inverse >> 20; }
INLINE uint place_in_pair(Slices all, uint slice) { return slice - pair_of_slice(all, slice) * all.per_pair; }

INLINE void load_slice(PRIVATE Chunk* chunks, Slices all, uint slice, uint lane) {
  if (slice >= all.count) return;
  const uint tile = 2 * place_in_pair(all, slice);
  UNROLL
  for (int i = 0; i < 4; ++i) {
    GLOBAL const uchar* panel = all.weights + all.panels[2 * pair_of_slice(all, slice) + i % 2];
    chunks[i] = load_chunk(panel, NESTED ? tile + i / 2 : min(tile + i / 2, all.last_tile), lane);
  }
}

KERNEL dot_matvec(MATMUL_BUFFERS, GLOBAL const float* in, GLOBAL const float* norm, ARGS(MatmulArgs)) {
  SHARED uint4 scratch[MATVEC_SHARED_BYTES / 16];
  SHARED size_t panels[2 * MATVEC_MOST_PAIRS];
  SHARED float squares[WARPS];
  const int id = THREAD, warp = (uint)id / LANES, lane = (uint)id % LANES;
  const int token = GROUP_X % args.token_tiles, first_pair = GROUP_X / args.token_tiles * args.span;
  const int pairs = min(args.span, args.a.blocks + args.b.blocks + args.c.blocks - first_pair);
  const int slices = (args.tiles + 1) / 2;
  const Slices all = {
      weights_a, panels, (uint)(pairs * slices), (uint)slices, (1U << 20) / slices + 1, (uint)args.tiles - 1};
  LOCAL uint4* bytes = scratch;
  LOCAL InputScale* scales = (LOCAL InputScale*)(bytes + 16 * slices);
  LOCAL float* sums = (LOCAL float*)(scales + 8 * slices);  // [pair][slice][side][row]

  // Weights do not depend on the kernel before, so they can be on their way while it runs.
  if (id < 2 * pairs) {
    const Job job = JOB_OF((first_pair + id / 2) * args.token_tiles + token);
    GLOBAL const uchar* panel =
        id % 2 ? panel_at(job, job.sides[1], args, 0) : panel_at(job, job.sides[0], args, 0);
    panels[id] = (size_t)panel - (size_t)weights_a;
  }
  if (args.normed && 32 * id < args.cols) prefetch_line(norm + 32 * id);
  BARRIER;
  Chunk chunks[4];
  load_slice(chunks, all, warp, lane);
  AWAIT_INPUTS;

  in += args.in + input_row(routes, args, token) * args.cols;
  float square = 0;
  for (int first = warp; first < 2 * slices; first += 2 * WARPS) {
    float4 x[2], factors[2];
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const int column = (first + i * WARPS) * TILE_COLS + 4 * lane;
      x[i] = load4(in, column, args.cols);
      factors[i] = args.normed ? load4(norm, column, args.cols) : FLOAT4(1, 1, 1, 1);
    }
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const int tile = first + i * WARPS;
      square = add_dot(square, x[i], x[i]);
      if (tile < 2 * slices)
        round_input((LOCAL uint*)(bytes + 8 * tile), scales + 4 * tile, x[i] * factors[i], lane);
    }
  }
  square = warp_sum(square);
  if (lane == 0) squares[warp] = square;
  BARRIER;

  UNROLL_BY(1)
  for (uint slice = warp; slice < all.count; slice += WARPS) {
    const uint first_chunk = 8 * place_in_pair(all, slice) + lane % 4;
    float sides[2] = {0, 0};
    UNROLL
    for (int t = 0; t < 2; ++t) {
      const uint4 low = bytes[2 * (first_chunk + 4 * t)], high = bytes[2 * (first_chunk + 4 * t) + 1];
      const uint inputs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      const InputScale input = scales[first_chunk + 4 * t];
      UNROLL
      for (int s = 0; s < 2; ++s)
        sides[s] = MAD(chunk_dot(chunks[2 * t + s], inputs, input), input.step, sides[s]);
    }
    LOCAL float* to = sums + 2 * PANEL_ROWS * slice;
    load_slice(chunks, all, slice + WARPS, lane);
    // Of a row's four lanes, the even ones add up the first side and the odd ones the second.
    float sum = (lane % 2 ? sides[1] : sides[0]) + SIMD_SWAP(lane % 2 ? sides[0] : sides[1], 1);
    sum += SIMD_SWAP(sum, 2);
    if (lane % 4 < 2) to[lane % 2 * PANEL_ROWS + lane / 4] = sum;
  }
  BARRIER;

  // Four lanes have a row of both sides.
  for (int row = warp * PANEL_ROWS + lane / 4; row < pairs * PANEL_ROWS; row += WARPS * PANEL_ROWS) {
    const int pair = row / PANEL_ROWS, at = row % PANEL_ROWS;
    const Job job = JOB_OF((first_pair + pair) * args.token_tiles + token);
    float a = 0, b = 0, all_squares = 0;
    for (int i = pair * slices + lane % 4; i < (pair + 1) * slices; i += 4)
      a += sums[2 * PANEL_ROWS * i + at], b += sums[2 * PANEL_ROWS * i + PANEL_ROWS + at];
    UNROLL
    for (int apart = 1; apart < 4; apart *= 2) a += SIMD_SWAP(a, apart), b += SIMD_SWAP(b, apart);
    UNROLL
    for (int w = 0; w < WARPS; ++w) all_squares += squares[w];
    const float scale = args.normed ? rsqrt(all_squares / (float)args.cols + args.epsilon) : 1;
    if (lane % 4 == 0) {
      write_output(job, args, token, at, a * scale + bias_at(job, job.sides[0], at),
                   b * scale + bias_at(job, job.sides[1], at));
    }
  }
}
