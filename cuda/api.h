// The part of CUDA's driver API that the device uses, as NVIDIA documents it. Nothing is linked: the library
// is opened when it is first needed, so building takes no toolkit.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace llamacore::cuda {

// Every object is an opaque pointer.
using Handle = struct CudaObject*;
using Address = uint64_t;

constexpr int kOutOfMemory = 2;
constexpr int kMultiprocessors = 16, kIntegrated = 18, kMajor = 75, kMinor = 76;  // a device's attributes
constexpr int kMostDynamicSharedBytes = 8;                                        // a function's
constexpr unsigned kNonBlockingStream = 1, kUntimedEvent = 2;

struct KernelNode {
  Handle function;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  void **parameters, **extra;
  Handle kernel, context;  // unused, since there is a function
};

struct Edge {
  uint8_t from_port, to_port, type;
  std::array<uint8_t, 5> reserved;
};
// The second kernel may start once every block of the first has said so.
constexpr Edge kProgrammaticEdge{1, 0, 1, {}};

#define LLAMACORE_CUDA_FUNCTIONS(F)                                                   \
  F(Init, unsigned)                                                                   \
  F(DriverGetVersion, int*)                                                           \
  F(GetErrorString, int, const char**)                                                \
  F(DeviceGetCount, int*)                                                             \
  F(DeviceGet, int*, int)                                                             \
  F(DeviceGetName, char*, int, int)                                                   \
  F(DeviceGetAttribute, int*, int, int)                                               \
  F(DeviceTotalMem_v2, size_t*, int)                                                  \
  F(DevicePrimaryCtxRetain, Handle*, int)                                             \
  F(CtxPushCurrent_v2, Handle)                                                        \
  F(CtxPopCurrent_v2, Handle*)                                                        \
  F(StreamCreate, Handle*, unsigned)                                                  \
  F(StreamSynchronize, Handle)                                                        \
  F(EventCreate, Handle*, unsigned)                                                   \
  F(EventRecord, Handle, Handle)                                                      \
  F(EventSynchronize, Handle)                                                         \
  F(MemGetInfo_v2, size_t*, size_t*)                                                  \
  F(MemAlloc_v2, Address*, size_t)                                                    \
  F(MemAllocHost_v2, uint8_t**, size_t)                                               \
  F(MemFreeHost, void*)                                                               \
  F(MemFree_v2, Address)                                                              \
  F(MemcpyHtoDAsync_v2, Address, const void*, size_t, Handle)                         \
  F(MemcpyDtoHAsync_v2, void*, Address, size_t, Handle)                               \
  F(MemcpyDtoDAsync_v2, Address, Address, size_t, Handle)                             \
  F(ModuleLoadData, Handle*, const void*)                                             \
  F(ModuleGetFunction, Handle*, Handle, const char*)                                  \
  F(FuncSetAttribute, Handle, int, int)                                               \
  F(GraphCreate, Handle*, unsigned)                                                   \
  F(GraphAddKernelNode_v2, Handle*, Handle, const Handle*, size_t, const KernelNode*) \
  F(GraphInstantiateWithFlags, Handle*, Handle, uint64_t)                             \
  F(GraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelNode*)               \
  F(GraphLaunch, Handle, Handle)                                                      \
  F(GraphExecDestroy, Handle)                                                         \
  F(GraphDestroy, Handle)

struct Api {
#define LLAMACORE_POINTER(name, ...) int (*name)(__VA_ARGS__);
  LLAMACORE_CUDA_FUNCTIONS(LLAMACORE_POINTER)
  // Null before CUDA 12.3, and then launches do not overlap.
  LLAMACORE_POINTER(GraphAddDependencies_v2, Handle, const Handle*, const Handle*, const Edge*, size_t)
#undef LLAMACORE_POINTER
  int version;  // 1000 major + 10 minor
};

// Throws DeviceError if there is no usable driver, or as `enter_driver` does.
const Api& api();

// Throws DeviceError or OutOfMemoryError unless `status` is 0.
void check(int status, const char* doing);

}  // namespace llamacore::cuda
