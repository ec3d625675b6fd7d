// NVIDIA's instructions, as inline PTX, which both NVRTC and NVIDIA's OpenCL compiler take. PTX is ten times
// the compute capability.

// A warp is a SIMD group.
#define SIMD 1
#define SIMD_WIDTH 32
#define SIMD_BARRIER warp_barrier()
#define SIMD_SWAP(value, apart) AS_FLOAT(shuffle_xor(AS_UINT(value), apart))
#define SIMD_MAX(value) warp_max(value)

// Only one thread adds to a place. Unlike a load and a store, a reduction does not make it wait.
#define ADD_TO(place, number) __asm__ volatile("red.global.add.f32 [%0],%1;" ::"l"(&(place)), "f"(number))

// Into the L2 cache.
INLINE void prefetch_line(GLOBAL const void* from) {
  __asm__ volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

INLINE uint4 load_once(GLOBAL const uint4* from) {
  uint a, b, c, d;
  __asm__ volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3},[%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                   : "l"(from));
  return UINT4(a, b, c, d);
}

// Each nibble of `picks` chooses a byte of high:low, or with its top bit that byte's sign.
INLINE uint permute(uint low, uint high, uint picks) {
  uint out;
  __asm__("prmt.b32 %0,%1,%2,%3;" : "=r"(out) : "r"(low), "r"(high), "r"(picks));
  return out;
}

INLINE uint look_up(uint indexes, uint4 table) {
  const uint picks = permute(indexes | indexes >> 4, 0, 0x20) & 0x7777,
             upper = permute(indexes << 4, 0, 0xBA98);
  return (permute(table.x, table.y, picks) & ~upper) | (permute(table.z, table.w, picks) & upper);
}

#define LOG2_E 1.44269504F
INLINE float power_of_two(float x) {
  __asm__("ex2.approx.ftz.f32 %0,%0;" : "+f"(x));
  return x;
}

// The reciprocal of a power of two.
INLINE float inverse_power(float x) { return AS_FLOAT(0x7F000000U - AS_UINT(x)); }

INLINE uint shuffle_from(uint value, int lane) {
  __asm__ volatile("shfl.sync.idx.b32 %0,%0,%1,31,0xffffffff;" : "+r"(value) : "r"(lane));
  return value;
}

INLINE uint shuffle_xor(uint value, int apart) {
  __asm__ volatile("shfl.sync.bfly.b32 %0,%0,%1,31,0xffffffff;" : "+r"(value) : "r"(apart));
  return value;
}

INLINE void warp_barrier() { __asm__ volatile("bar.warp.sync 0xffffffff;" ::: "memory"); }

INLINE float warp_max(float value) {
  UNROLL
  for (int apart = 1; apart < 32; apart *= 2) value = fmax(value, SIMD_SWAP(value, apart));
  return value;
}

INLINE uint warp_max_bits(uint value) {
#if PTX >= 80
  __asm__ volatile("redux.sync.max.u32 %0,%0,0xffffffff;" : "+r"(value));
#else
  UNROLL
  for (int apart = 1; apart < 32; apart *= 2) value = max(value, shuffle_xor(value, apart));
#endif
  return value;
}

INLINE float warp_sum(float value) {
  UNROLL
  for (int apart = 1; apart < 32; apart *= 2) value += SIMD_SWAP(value, apart);
  return value;
}

#if PTX >= 75
// Two float16 in a word.
INLINE uint pair_of(float low, float high) {
#if PTX >= 80
  uint out;
  __asm__("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
#else
  return to_half(low) | to_half(high) << 16;
#endif
}

INLINE uint pair_times(uint a, uint b) {
  __asm__("mul.rn.f16x2 %0,%0,%1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE uint pair_fma(uint a, uint b, uint c) {
  __asm__("fma.rn.f16x2 %0,%0,%1,%2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// sums[16][8] += a[16][16] b[16][8], in float32. Lane 4g + t has the pairs at columns 2t and 2t + 8 of a's
// rows g and g + 8 (row first), the pairs at rows 2t and 2t + 8 of b's column g, and columns 2t and 2t + 1 of
// the sums' rows g and g + 8 (column first).
#if PTX >= 80
#define MMA(sums, a0, a1, a2, a3, b0, b1)                                                                    \
  __asm__(                                                                                                   \
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
      : "+f"((sums)[0]), "+f"((sums)[1]), "+f"((sums)[2]), "+f"((sums)[3])                                   \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
#else  // Turing takes eight columns at a time.
#define HALF_MMA(sums, a0, a1, b)                                                                      \
  __asm__("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};" \
          : "+f"((sums)[0]), "+f"((sums)[1]), "+f"((sums)[2]), "+f"((sums)[3])                         \
          : "r"(a0), "r"(a1), "r"(b))
#define MMA(sums, a0, a1, a2, a3, b0, b1) \
  do {                                    \
    HALF_MMA(sums, a0, a1, b0);           \
    HALF_MMA(sums, a2, a3, b1);           \
  } while (0)
#endif

// Four fragments of 8 by 8 float16. Lane 8i + r points to row r of fragment i, and lane 4g + t gets pair t of
// column g of each.
INLINE uint4 load_transposed(LOCAL const uint4* row) {
  uint a, b, c, d;
  __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3},[%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                   : "r"(SHARED_ADDRESS(row))
                   : "memory");
  return UINT4(a, b, c, d);
}

#if PTX >= 80
INLINE void start_copy(LOCAL uint4* to, GLOBAL const uint4* from) {
  __asm__ volatile("cp.async.cg.shared.global [%0],[%1],16;" ::"r"(SHARED_ADDRESS(to)), "l"(from) : "memory");
}
#define COMMIT_COPIES __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define WAIT_FOR_COPIES(batches_left) __asm__ volatile("cp.async.wait_group " #batches_left ";" ::: "memory")
#else
INLINE void start_copy(LOCAL uint4* to, GLOBAL const uint4* from) { *to = *from; }
#define COMMIT_COPIES
#define WAIT_FOR_COPIES(batches_left)
#endif
#endif
