// A matmul on Hopper's tensor cores, for prompts. Weights go from memory to registers and become float16
// there, as in `mma_matmul`. The last warp copies the input in bulk to a ring of STAGES tiles in shared
// memory, from which wgmma reads it. The other warps decode half a tile while the half before is multiplied.
#define WARPS (THREADS / 32 - 1)
#define SIDE_ROWS (WARPS * PANEL_ROWS)
#include "half_weights.cl"

// wgmma reads cores of 8 tokens by 8 columns. Those of the same tokens follow each other.
#define CORE_BYTES 128
#define TOKEN_BYTES (2 * TILE_COLS)
#define STAGE_BYTES (TOKENS * TOKEN_BYTES)
// How many halves may be unfinished. Float16 weights need no decoding, so wgmma reads the very registers that
// the next tile is loaded into.
#define PENDING (BITS <= 8 ? 1 : 0)
#define TILES_AHEAD 4  // of weights, on their way to the L2 cache

#define EIGHT(s, i)                                                                           \
  "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), "+f"(s[i + 4]), "+f"(s[i + 5]), \
      "+f"(s[i + 6]), "+f"(s[i + 7])

// sums[64 rows][64 tokens] += a[64][16] b[16][64]. Each warp has 16 of the rows, in the fragments of MMA.
// The descriptor has, in units of 16 bytes, b's address, and the distances to its next 8 columns and tokens.
INLINE void start_wgmma(float (&sums)[32], uint2 upper, uint2 lower, uint b) {
  const size_t descriptor =
      (b & 0x3FFFF) >> 4 | (size_t)(CORE_BYTES / 16) << 16 | (size_t)(8 * TOKEN_BYTES / 16) << 32;
  __asm__ volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,"
      "%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31},{%32,%33,%34,%35},%36,1,1,1,0;"
      : EIGHT(sums, 0), EIGHT(sums, 8), EIGHT(sums, 16), EIGHT(sums, 24)
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "l"(descriptor));
}

// Waits until the barrier has completed its `use`th phase, counting from 0.
INLINE void await_phase(uint barrier, int use) {
  uint done = 0;
  while (!done) {
    __asm__ volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p,[%1],%2; selp.u32 %0,1,0,p;}"
                     : "=r"(done)
                     : "r"(barrier), "r"(use & 1)
                     : "memory");
  }
}

INLINE void start_stage(uint stage, uint full, const uchar* from) {
  __asm__ volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _,[%3],%2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1],%2,[%3];" ::"r"(stage),
      "l"(from), "r"(STAGE_BYTES), "r"(full)
      : "memory");
}

// A group's tokens start at a multiple of 8, so an expert's tile may have up to 7 of another's before it.
// The input is padded by TOKENS tokens. The results of both are dropped.
KERNEL wgmma_matmul(MATMUL_BUFFERS, const uchar* in, const float* token_scales, ARGS(MatmulArgs)) {
  extern SHARED __align__(128) uint4 ring[];
  SHARED size_t barriers[2 * STAGES];  // a stage is full, and then read by all warps
  SHARED float own_scales[TOKENS];
  const int id = THREAD, warp = (int)shuffle_from(id / LANES, 0), lane = id % LANES;
  const Job job = FIND_JOB();
  if (job.first >= job.end) return;
  const int start = job.first / 8 * 8;

  const uint stages = SHARED_ADDRESS(ring), full = SHARED_ADDRESS(barriers), empty = full + 8 * STAGES;
  if (id < 2 * STAGES) {
    __asm__ volatile(
        "mbarrier.init.shared::cta.b64 [%0],%1; fence.proxy.async.shared::cta;" ::"r"(full + 8 * id),
        "r"(id < STAGES ? 1 : WARPS)
        : "memory");
  }
  const uchar* panels[2];
  const uint tile_bytes = args.panel_bytes / args.tiles;
  Chunk next[2];
  UNROLL
  for (int s = 0; s < 2; ++s) {
    panels[s] = panel_at(job, job.sides[s], args, min(warp, WARPS - 1) * PANEL_ROWS);
    next[s] = load_chunk(panels[s], 0, lane);
    if (128 * lane < min(TILES_AHEAD, args.tiles) * tile_bytes) prefetch_line(panels[s] + 128 * lane);
  }
  BARRIER;
  AWAIT_INPUTS;
  if (warp == WARPS) {
    const size_t tile_step = (size_t)((args.tokens + 7) / 8) * 8 * TOKEN_BYTES;
    for (int tile = 0; tile < args.tiles && lane == 0; ++tile) {
      const int stage = tile % STAGES;
      if (tile >= STAGES) await_phase(empty + 8 * stage, tile / STAGES - 1);
      start_stage(stages + stage * STAGE_BYTES, full + 8 * stage,
                  in + tile * tile_step + (size_t)start * TOKEN_BYTES);
    }
    return;
  }
  if (id < TOKENS) own_scales[id] = token_scales[min(start + id, job.end - 1)];

  float sums[TOKENS / 64][32] = {{0}};
  UNROLL_BY(1)
  for (int tile = 0; tile < args.tiles; ++tile) {
    const int stage = tile % STAGES;
    Chunk chunks[2];
    HalfScales scales[2];
    UNROLL
    for (int s = 0; s < 2; ++s) {
      chunks[s] = next[s];
      scales[s] = half_scales(chunks[s], job.sides[s].f16_scale);
      next[s] = load_chunk(panels[s], min(tile + 1, args.tiles - 1), lane);
      const uint ahead = (tile + TILES_AHEAD) * tile_bytes + 128 * lane;
      if (128 * lane < tile_bytes && ahead < args.panel_bytes) prefetch_line(panels[s] + ahead);
    }
    await_phase(full + 8 * stage, tile / STAGES);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      uint2 w[4][2];
      UNROLL
      for (int i = 0; i < 8; ++i) {
        uint2& four = w[i / 2][i % 2];
        four = half_weights(chunks[i % 2], scales[i % 2], job.sides[i % 2].f16_scale, 4 * half + i / 2);
        __asm__ volatile("" : "+r"(four.x), "+r"(four.y));  // decoded before the fence
      }
      __asm__ volatile("wgmma.fence.sync.aligned;" ::: "memory");
      UNROLL
      for (int i = 0; i < 4 * (TOKENS / 64); ++i) {
        const int j = i / (TOKENS / 64), n = i % (TOKENS / 64);
        start_wgmma(sums[n], w[j][0], w[j][1],
                    stages + stage * STAGE_BYTES + 2 * (4 * half + j) * CORE_BYTES + n * 64 * TOKEN_BYTES);
      }
      __asm__ volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING)
                       : "memory");
      if (half == 0 && tile > 0 && lane == 0)
        __asm__ volatile("mbarrier.arrive.shared::cta.b64 _,[%0];" ::"r"(empty + 8 * ((tile - 1) % STAGES))
                         : "memory");
    }
  }
  __asm__ volatile("wgmma.wait_group.sync.aligned 0; bar.sync 1,%0;" ::"n"(WARPS * LANES) : "memory");

  const int at = warp * PANEL_ROWS + lane / 4;
  const float back[2] = {1 / job.sides[0].f16_scale, 1 / job.sides[1].f16_scale};
  const float biases[2] = {bias_at(job, job.sides[0], at), bias_at(job, job.sides[1], at)};
  UNROLL
  for (int i = 0; i < TOKENS / 4; ++i) {
    float* four = &sums[i / 16][i % 16 / 2 * 4 + i % 2];
    __asm__ volatile("" : "+f"(four[0]), "+f"(four[2]));  // read after the last wait
    const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (i >= 2 || start + token >= job.first) {
      write_output(job, args, start + token, at, four[0] * back[0] * own_scales[token] + biases[0],
                   four[2] * back[1] * own_scales[token] + biases[1]);
    }
  }
}
