// The macros that the shared kernels (csrc/gpu/kernels) are written in, for the Metal Shading Language 2.3
// (macOS 11). Only what the kernels use is taken from its namespace, so that none of their names can clash.
using metal::exp;
using metal::fabs;
using metal::fma;
using metal::fmax;
using metal::fmin;
using metal::max;
using metal::min;
using metal::rint;
using metal::rsqrt;
using metal::tanh;

// Buffers without an index take theirs in order.
#define KERNEL [[max_total_threads_per_threadgroup(THREADS)]] kernel void
#define GROUP_ARGS(type) constant type &args, uint2 group_at [[threadgroup_position_in_grid]]
#define GROUP_X ((int)group_at.x)
#define GROUP_Y ((int)group_at.y)
#define BARRIER metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup)

#if SIMD
// Metal does not say which threads form a SIMD group, so they are numbered by their groups. The host makes
// sure that these are full, and have at least 8 threads.
#define ARGS(type)                                                \
  GROUP_ARGS(type), uint simd_lane [[thread_index_in_simdgroup]], \
      uint simd_at [[simdgroup_index_in_threadgroup]], uint simd_lanes [[threads_per_simdgroup]]
#define SIMD_WIDTH ((int)simd_lanes)
#define THREAD ((int)(simd_at * simd_lanes + simd_lane))
#define SIMD_BARRIER metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup)
#define SIMD_SWAP(value, apart) AS_FLOAT(metal::simd_shuffle_xor(AS_UINT(value), (ushort)(apart)))
#define SIMD_MAX(value) metal::simd_max(value)
#else
#define ARGS(type) GROUP_ARGS(type), uint thread_at [[thread_index_in_threadgroup]]
#define THREAD ((int)thread_at)
#endif

#define GLOBAL device
#define SHARED threadgroup
#define LOCAL threadgroup
#define PRIVATE thread

#define FLOAT2 float2
#define FLOAT4 float4
#define UINT4 uint4
#define AS_FLOAT(bits) as_type<float>((uint)(bits))
#define AS_UINT(number) as_type<uint>(number)
#define MAD metal::fma

#include "macros.cl"

// float16 in the low bits of a word. It is only ever loaded and stored.
INLINE float from_half(uint bits) { return (float)as_type<half>((ushort)bits); }
INLINE uint to_half(float number) { return as_type<ushort>((half)number); }
