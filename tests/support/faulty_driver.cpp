// Stands in front of the real OpenCL and CLBlast, and misbehaves as the environment says:
//   POSE     the device claims to be a GPU, with this many bytes of memory
//   LARGEST  and no buffer larger than this
//   MAKER    the platform has this name. Unless it is PoCL's, programs are stored, which doubles PoCL's work
//   BUDGET   buffers are refused once this many bytes have been asked for
//   LOST     a write of this many bytes or more fails
//   KERNEL   as in patch.h
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>

#include "patch.h"

#define REAL(library, name) reinterpret_cast<decltype(&(name))>(dlsym(dlopen(library, RTLD_NOW), #name))
#define OPENCL(name) REAL("libOpenCL.so.1", name)

static uint64_t number(const char* name) { return getenv(name) != nullptr ? atoll(getenv(name)) : 0; }

extern "C" {

int compiled = 0, sgemms = 0;

int clGetPlatformInfo(void* platform, uint32_t key, size_t room, void* out, size_t* size) {
  if (getenv("MAKER") == nullptr || key != 0x0902)
    return OPENCL(clGetPlatformInfo)(platform, key, room, out, size);
  strcpy(static_cast<char*>(out), getenv("MAKER"));
  return 0;
}

int clGetDeviceInfo(void* device, uint32_t key, size_t room, void* out, size_t* size) {
  const uint64_t posed = key == 0x1000   ? 4
                         : key == 0x101F ? number("POSE")
                         : key == 0x1010 ? number("LARGEST")
                                         : 0;
  if (number("POSE") == 0 || posed == 0) return OPENCL(clGetDeviceInfo)(device, key, room, out, size);
  memcpy(out, &posed, sizeof posed);
  return 0;
}

void* clCreateBuffer(void* context, uint64_t flags, size_t bytes, void* host, int* status) {
  static uint64_t asked = 0;
  if (number("BUDGET") == 0 || bytes < (1 << 20) || (asked += bytes) <= number("BUDGET"))
    return OPENCL(clCreateBuffer)(context, flags, bytes, host, status);
  *status = -4;
  return nullptr;
}

int clEnqueueWriteBuffer(void* queue, void* to, uint32_t waits, size_t at, size_t bytes, void* from,
                         uint32_t count, void* after, void* event) {
  if (number("LOST") != 0 && bytes >= number("LOST")) return -5;
  return OPENCL(clEnqueueWriteBuffer)(queue, to, waits, at, bytes, from, count, after, event);
}

void* clCreateProgramWithSource(void* context, uint32_t count, const char** texts, const size_t* sizes,
                                int* status) {
  ++compiled;
  const std::string source = patched(texts[0], "");
  const char* text = source.c_str();
  return OPENCL(clCreateProgramWithSource)(context, count, &text, sizes, status);
}

int CLBlastSgemm(int layout, int ta, int tb, size_t m, size_t n, size_t k, float alpha, void* a, size_t a_at,
                 size_t a_row, void* b, size_t b_at, size_t b_row, float beta, void* c, size_t c_at,
                 size_t c_row, void* queue, void* event) {
  ++sgemms;
  return REAL("libclblast.so.1", CLBlastSgemm)(layout, ta, tb, m, n, k, alpha, a, a_at, a_row, b, b_at, b_row,
                                               beta, c, c_at, c_row, queue, event);
}
}
