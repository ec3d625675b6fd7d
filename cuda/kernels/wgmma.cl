// What the matmuls on Hopper's tensor cores share. Weights go from memory to registers and become float16
// there, as in `mma_matmul`. The input is copied in bulk to a ring of STAGES stages in shared memory, from
// which wgmma reads it.
//
// A group's tokens start at a multiple of 8, so an expert's tile may have up to 7 of another's before it.
// The input is padded by TOKENS tokens. The results of both are dropped.
#include "half_input.cl"
#include "half_weights.cl"

// wgmma reads cores of 8 tokens by 8 columns. Those of the same tokens follow each other.
#define CORE_BYTES 128
#define TOKEN_BYTES (2 * TILE_COLS)
#define INPUT_BYTES (TOKENS * TOKEN_BYTES)  // of a tile

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64                                                     \
  FIRST_32                                                           \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// The lower half of a descriptor: in units of 16 bytes, a tile's address and the distance between its cores.
INLINE uint describe_input(uint address) { return (address & 0x3FFFF) >> 4 | CORE_BYTES / 16 << 16; }

// sums[64 rows][TOKENS] gains or becomes a[64][16] b[16][TOKENS]. Each warp has 16 of the rows, in the
// fragments of MMA.
template <int ADDS>
INLINE void start_wgmma(float (&sums)[TOKENS / 2], uint2 upper, uint2 lower, uint b) {
  const size_t descriptor = b | (size_t)(8 * TOKEN_BYTES / 16) << 32;  // and that to the next 8 tokens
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

// Starts one of a slice's four halves of a tile, and waits until at most PENDING are under way.
INLINE void multiply_half(float (&sums)[TOKENS / 2], const Job& job, const Chunk* chunks,
                          const HalfScales* steps, uint input, int half) {
  uint2 w[4][2];
  UNROLL
  for (int i = 0; i < 8; ++i) {
    uint2& four = w[i / 2][i % 2];
    four = half_weights(chunks[i % 2], steps[i % 2], job.sides[i % 2].f16_scale, half % 2 * 4 + i / 2);
    __asm__ volatile("" : "+r"(four.x), "+r"(four.y));  // decoded before the fence
  }
  __asm__ volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL
  for (int j = 0; j < 4; ++j) {
    const uint b = input + 2 * (half % 2 * 4 + j) * CORE_BYTES / 16;
    half + j == 0 ? start_wgmma<0>(sums, w[j][0], w[j][1], b) : start_wgmma<1>(sums, w[j][0], w[j][1], b);
  }
  __asm__ volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING)
                   : "memory");
}

#define AWAIT_SUMS __asm__ volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory")

// Adds a slice's sums for two tokens of both sides, after AWAIT_SUMS. `scales` has those of both tokens.
INLINE float4 add_fragment(float4 totals, float* sums, float4 scales) {
  UNROLL
  for (int e = 0; e < 4; ++e) __asm__ volatile("" : "+f"(sums[e]));  // read after the wait
  return FLOAT4(add_slice(totals.x, sums[0], scales.x), add_slice(totals.y, sums[1], scales.z),
                add_slice(totals.z, sums[2], scales.x), add_slice(totals.w, sums[3], scales.z));
}

// A barrier completes a phase when `count` threads, and the bytes that they expect, have arrived.
INLINE void init_barrier(uint barrier, int count) {
  __asm__ volatile("mbarrier.init.shared::cta.b64 [%0],%1; fence.proxy.async.shared::cta;" ::"r"(barrier),
                   "r"(count)
                   : "memory");
}

INLINE void arrive(uint barrier) {
  __asm__ volatile("mbarrier.arrive.shared::cta.b64 _,[%0];" ::"r"(barrier) : "memory");
}

INLINE void arrive_as_warp(uint barrier, int lane) {
  SIMD_BARRIER;
  if (lane == 0) arrive(barrier);
}

INLINE void expect_bytes(uint barrier, uint bytes) {
  __asm__ volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _,[%0],%1;" ::"r"(barrier), "r"(bytes)
                   : "memory");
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
