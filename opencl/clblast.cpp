// CLBlast's matmul, where that library is installed.
#include "base/error.h"
#include "opencl/device.h"

namespace llamacore::cl {
namespace {

constexpr int kRowMajor = 101, kAsItIs = 111, kTransposed = 112;

// The layout, two transpositions, m, n, k, alpha, A, B, beta, C, the queue and an event. A matrix is a
// buffer, an offset and the length of a row.
using SgemmCall = Int (*)(int, int, int, size_t, size_t, size_t, float, Handle, size_t, size_t, Handle,
                          size_t, size_t, float, Handle, size_t, size_t, Handle*, Handle*);

struct Clblast {
  Clblast() {
    const Library library =
        driver_library("LLAMACORE_CLBLAST_LIBRARY", "libclblast.so.1", "libclblast.1.dylib", "clblast.dll");
    if (!library.find(sgemm, "CLBlastSgemm"))
      error = text("CLBlast cannot be loaded (", library ? "it has no CLBlastSgemm" : library.error(), ")");
  }

  SgemmCall sgemm = nullptr;
  std::string error;
};

const Clblast& clblast() {
  static const Clblast& loaded = *new Clblast();
  return loaded;
}

}  // namespace

std::string OpenClDevice::sgemm_obstacle() { return clblast().error; }

void OpenClDevice::sgemm(const Sgemm& p) {
  api();
  const std::scoped_lock lock(queue_mutex_);
  check(clblast().sgemm(kRowMajor, kAsItIs, kTransposed, p.tokens, p.rows, p.cols, 1, handle_of(*p.in),
                        p.in_offset, p.cols, handle_of(*p.weights), 0, p.cols, p.add ? 1 : 0,
                        handle_of(*p.out), p.out_offset, p.out_width, &queue_, nullptr),
        "BlastSgemm");
}

}  // namespace llamacore::cl
