// The macros that the shared kernels (csrc/gpu/kernels) are written in, for OpenCL C 1.2.
#if LEAST_GROUPS > \
    1  // NVIDIA's compiler would put a size before the limit on registers that the host gives it
#define KERNEL __kernel void
#else
#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#endif
#define ARGS(type) const type args
#define THREAD ((int)get_local_id(0))
#define GROUP_X ((int)get_group_id(0))
#define GROUP_Y ((int)get_group_id(1))
#define GROUPS_X ((int)get_num_groups(0))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)

#define GLOBAL __global
#define SHARED __local  // declares a group's array, to which pointers are LOCAL
#define LOCAL __local
#define PRIVATE __private
#define SHARED_ADDRESS(pointer) ((uint)(size_t)(pointer))

#define FLOAT2 (float2)
#define FLOAT4 (float4)
#define UINT2 (uint2)
#define UINT4 (uint4)
#define AS_FLOAT(bits) as_float((uint)(bits))
#define AS_UINT(number) as_uint(number)
#define MAD(a, b, c) ((a) * (b) + (c))  // fused where the device can

#include "macros.cl"

// float16 in the low bits of a word. Not every device can compute with it, but all can load and store it.
INLINE float from_half(uint bits) {
  const ushort own = (ushort)bits;
  return vload_half(0, (__private const half*)&own);
}

INLINE uint to_half(float number) {
  ushort own;
  vstore_half_rte(number, 0, (__private half*)&own);
  return own;
}

#if PTX
#include "ptx.cl"
#endif
