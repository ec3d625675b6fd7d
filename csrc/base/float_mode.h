#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace llamacore {

// Gives this thread the engine's float mode for a scope, whatever the host program or its other libraries
// have set: round to nearest, no traps and, on x86, subnormals as zero, since they can cost 100 cycles.
class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

#ifdef __x86_64__
  FloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(kMaskTraps | kFlushToZero | kDenormalsAreZero); }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kMaskTraps = 0x1F80, kFlushToZero = 0x8000, kDenormalsAreZero = 0x40;
  unsigned saved_;
#else
  FloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~FloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace llamacore
