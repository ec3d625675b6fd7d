// A matmul on Hopper's tensor cores, for prompts. Weights go from memory to registers and become float16
// there, as in `mma_matmul`. The first thread copies the input in bulk to a ring of STAGES tiles in shared
// memory, from which wgmma reads it. A warp decodes half a tile while up to PENDING halves are multiplied.
#define WARPS (THREADS / 32)
#define SIDE_ROWS (WARPS * PANEL_ROWS)
#include "half_input.cl"
#include "half_weights.cl"

// wgmma reads cores of 8 tokens by 8 columns. Those of the same tokens follow each other.
#define CORE_BYTES 128
#define TOKEN_BYTES (2 * TILE_COLS)
#define INPUT_BYTES (TOKENS * TOKEN_BYTES)
#define STAGE_BYTES (INPUT_BYTES + 8 * TOKENS)  // with the scales of its slice
#define SLICES_AHEAD 2                          // of weights, on their way to the L2 cache

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64                                                     \
  FIRST_32                                                           \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// sums[64 rows][TOKENS] gains or becomes a[64][16] b[16][TOKENS]. Each warp has 16 of the rows, in the
// fragments of MMA. The descriptor has, in units of 16 bytes, b's address, and the distances to its next 8
// columns and tokens.
template <int ADDS>
INLINE void start_wgmma(float (&sums)[TOKENS / 2], uint2 upper, uint2 lower, uint b) {
  const size_t descriptor =
      (b & 0x3FFFF) >> 4 | (size_t)(CORE_BYTES / 16) << 16 | (size_t)(8 * TOKEN_BYTES / 16) << 32;
#define WGMMA(tokens, registers, rest, ...)                                                            \
  __asm__ volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32.f16.f16 {" registers "}," rest \
                   ",1,1,0;"                                                                           \
                   : __VA_ARGS__                                                                       \
                   : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "l"(descriptor), "n"(ADDS))
#if TOKENS == 32
  WGMMA(32, FIRST_16, "{%16,%17,%18,%19},%20,%21", SIXTEEN(0));
#elif TOKENS == 64
  WGMMA(64, FIRST_32, "{%32,%33,%34,%35},%36,%37", SIXTEEN(0), SIXTEEN(16));
#else
  WGMMA(128, FIRST_64, "{%64,%65,%66,%67},%68,%69", SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48));
#endif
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

INLINE void start_bulk_copy(uint to, const void* from, uint bytes, uint full) {
  __asm__ volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1],%2,[%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(full)
      : "memory");
}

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
  __asm__ volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _,[%0],%1;" ::"r"(full), "r"(STAGE_BYTES)
                   : "memory");
  start_bulk_copy(to, ring.in + tile * padded_tokens(args) * TOKEN_BYTES, INPUT_BYTES, full);
  start_bulk_copy(to + INPUT_BYTES, ring.scales + tile / 2 * padded_tokens(args), 8 * TOKENS, full);
}

INLINE void release_stage(Ring ring, int tile, int lane) {
  SIMD_BARRIER;
  if (lane == 0)
    __asm__ volatile("mbarrier.arrive.shared::cta.b64 _,[%0];" ::"r"(ring.empty + 8 * (tile % STAGES))
                     : "memory");
}

// A group's tokens start at a multiple of 8, so an expert's tile may have up to 7 of another's before it.
// The input is padded by TOKENS tokens. The results of both are dropped.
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
  if (id < 2 * STAGES) {
    __asm__ volatile(
        "mbarrier.init.shared::cta.b64 [%0],%1; fence.proxy.async.shared::cta;" ::"r"(ring.full + 8 * id),
        "r"(id < STAGES ? 1 : WARPS)
        : "memory");
  }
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

  float sums[TOKENS / 2] = {0}, totals[TOKENS / 2] = {0}, squares = 0;
  UNROLL_BY(1)
  for (int slice = 0; slice < slices; ++slice) {
    UNROLL
    for (int t = 0; t < 2; ++t) {
      const int tile = 2 * slice + t;
      const uint stage = ring.stages + tile % STAGES * STAGE_BYTES;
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
      UNROLL
      for (int half = 0; half < 2; ++half) {
        uint2 w[4][2];
        UNROLL
        for (int i = 0; i < 8; ++i) {
          uint2& four = w[i / 2][i % 2];
          four = half_weights(chunks[i % 2], steps[i % 2], job.sides[i % 2].f16_scale, 4 * half + i / 2);
          __asm__ volatile("" : "+r"(four.x), "+r"(four.y));  // decoded before the fence
        }
        __asm__ volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL
        for (int j = 0; j < 4; ++j) {
          const uint b = stage + 2 * (4 * half + j) * CORE_BYTES;
          t + half + j == 0 ? start_wgmma<0>(sums, w[j][0], w[j][1], b)
                            : start_wgmma<1>(sums, w[j][0], w[j][1], b);
        }
        __asm__ volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING)
                         : "memory");
        if (t == 1 && half == 0) release_stage(ring, tile - 1, lane);
      }
    }
    __asm__ volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    const float2* scales =
        (const float2*)(stages + ((2 * slice + 1) % STAGES * STAGE_BYTES + INPUT_BYTES) / 16);
    squares += scales[id % TOKENS].y;
    UNROLL
    for (int n = 0; n < TOKENS / 8; ++n) {
      const float4 two = ((const float4*)scales)[4 * n + lane % 4];
      UNROLL
      for (int e = 0; e < 4; ++e) {
        float& sum = sums[4 * n + e];
        __asm__ volatile("" : "+f"(sum));  // read after the wait
        totals[4 * n + e] = add_slice(totals[4 * n + e], sum, e % 2 ? two.z : two.x);
      }
    }
    release_stage(ring, 2 * slice + 1, lane);
  }
  if (id < TOKENS) factors[id] = rms_factor(squares, args);
  BARRIER;

  const int at = warp * PANEL_ROWS + lane / 4;
  const float2 biases = biases_at(job, at);
  UNROLL
  for (int i = 0; i < TOKENS / 4; ++i) {
    const float* four = totals + i / 2 * 4 + i % 2;
    const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (i >= 2 || start + token >= job.first)
      write_totals(job, args, start + token, at, FLOAT2(four[0], four[2]), factors[token], biases);
  }
}
