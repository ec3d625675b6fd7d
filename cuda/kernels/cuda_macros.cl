// The macros that the shared kernels (csrc/gpu/kernels) are written in, for CUDA C++, and the few parts of
// OpenCL's library that they use.
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;

#if LEAST_GROUPS
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, LEAST_GROUPS)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#endif
#define ARGS(type) const type args
#define THREAD ((int)threadIdx.x)
#define GROUP_X ((int)blockIdx.x)
#define GROUP_Y ((int)blockIdx.y)
#define GROUPS_X ((int)gridDim.x)
#define BARRIER __syncthreads()

#define GLOBAL
#define SHARED __shared__
#define LOCAL
#define PRIVATE
#define SHARED_ADDRESS(pointer) ((uint)__cvta_generic_to_shared(pointer))

#define FLOAT2 make_float2
#define FLOAT4 make_float4
#define UINT2 make_uint2
#define UINT4 make_uint4
#define AS_FLOAT(bits) __uint_as_float((uint)(bits))
#define AS_UINT(number) __float_as_uint(number)
#define MAD fmaf
#define INFINITY __int_as_float(0x7F800000)
#define __asm__ asm

#if OVERLAPS
// Lets the next kernel start, and waits until the previous one has finished and its writes are visible.
#define AWAIT_INPUTS __asm__ volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory")
#endif

#include "macros.cl"

#define FLOAT4_OPERATOR(op)                                                        \
  INLINE float4 operator op(float4 a, float4 b) {                                  \
    return FLOAT4(a.x op b.x, a.y op b.y, a.z op b.z, a.w op b.w);                 \
  }                                                                                \
  INLINE float4 operator op(float4 a, float b) { return a op FLOAT4(b, b, b, b); } \
  INLINE float4 operator op(float a, float4 b) { return FLOAT4(a, a, a, a) op b; } \
  template <class T>                                                               \
  INLINE float4& operator op## = (float4 & a, T b) {                               \
    return a = a op b;                                                             \
  }
FLOAT4_OPERATOR(+)
FLOAT4_OPERATOR(-)
FLOAT4_OPERATOR(*)

INLINE float4 fmax(float4 a, float4 b) {
  return FLOAT4(fmaxf(a.x, b.x), fmaxf(a.y, b.y), fmaxf(a.z, b.z), fmaxf(a.w, b.w));
}

template <class T>
INLINE T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}

INLINE uint4 as_uint4(float4 a) { return UINT4(AS_UINT(a.x), AS_UINT(a.y), AS_UINT(a.z), AS_UINT(a.w)); }
INLINE float4 as_float4(uint4 a) {
  return FLOAT4(AS_FLOAT(a.x), AS_FLOAT(a.y), AS_FLOAT(a.z), AS_FLOAT(a.w));
}

// float16 in the low bits of a word.
INLINE float from_half(uint bits) {
  float number;
  __asm__("cvt.f32.f16 %0,%1;" : "=f"(number) : "h"((ushort)bits));
  return number;
}

INLINE uint to_half(float number) {
  ushort bits;
  __asm__("cvt.rn.f16.f32 %0,%1;" : "=h"(bits) : "f"(number));
  return bits;
}

#if PTX
#include "ptx.cl"
#endif
