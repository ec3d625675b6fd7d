// A threadgroup as fibres, for x86-64, in the least friendly order that Metal allows: each thread runs as far
// as it can before the next starts, and SIMD groups do not follow the threads' indexes.
#include "threads.h"

#include <xmmintrin.h>

#include <cstring>

namespace {

enum Stop { kAtSimdMeeting, kAtBarrier, kDone, kFaulted };

struct Fibre {
  EmulatedThread thread;
  void* top;
  Stop stop;
  alignas(64) char stack[(32 << 10) + 192];
};

Fibre fibres[1024];
void* scheduler;
unsigned posted[64], published[64];
const char* the_fault;
const EmulatedKernel* the_kernel;
const Binding* the_bindings;

// Not swapcontext, which makes a system call each time.
inline void jump(void** save, void* to) {
  asm volatile(
      "lea -128(%%rsp), %%rsp; push %%rbp; lea 1f(%%rip), %%rax; push %%rax; mov %%rsp, (%0);"
      "mov %1, %%rsp; pop %%rax; jmp *%%rax;"
      "1: pop %%rbp; lea 128(%%rsp), %%rsp"
      : "+D"(save), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "memory", "cc");
}

void stop(Stop why) {
  auto* self = reinterpret_cast<Fibre*>(running);
  self->stop = why;
  jump(&self->top, scheduler);
}

void start() {
  the_kernel->run(the_bindings);
  stop(kDone);
}

// Up to the group's next barrier, or the end.
Stop run_simd_group(Fibre* lanes, unsigned width) {
  while (true) {
    for (Fibre* lane = lanes; lane < lanes + width; ++lane) {
      running = &lane->thread;
      jump(&scheduler, lane->top);
      if (lane->stop != lanes->stop || lane->thread.trace != lanes->thread.trace)
        the_fault = the_fault != nullptr ? the_fault : "the threads of a SIMD group went different ways";
      if (the_fault != nullptr) return kFaulted;
    }
    if (lanes->stop != kAtSimdMeeting) return lanes->stop;
    memcpy(published, posted, sizeof posted);
  }
}

void run_group(unsigned x, unsigned y, unsigned threads, unsigned simd_width) {
  const unsigned width = threads < simd_width ? threads : simd_width;  // a small group leaves lanes idle
  if (threads % width != 0) {
    the_fault = "the emulator cannot run a last SIMD group that is not full";
    return;
  }
  memset(the_kernel->memory, 0xFF, the_kernel->memory_end - the_kernel->memory);  // NaN
  for (unsigned i = 0; i < threads; ++i) {
    fibres[i].thread = {x, y, i % width * (threads / width) + i / width, i % width, i / width, simd_width, 0};
    void** top = reinterpret_cast<void**>(fibres[i].stack + sizeof fibres[i].stack) - 2;
    *top = reinterpret_cast<void*>(start), fibres[i].top = top;
  }
  for (Stop first = kAtBarrier; first == kAtBarrier;) {
    first = run_simd_group(fibres, width);
    for (unsigned i = width; i < threads && the_fault == nullptr; i += width) {
      if (run_simd_group(fibres + i, width) != first && the_fault == nullptr)
        the_fault = "only some threads came to a barrier";
    }
    if (the_fault != nullptr) return;
  }
}

}  // namespace

EmulatedThread* running;

void meet_group() { stop(kAtBarrier); }

const unsigned* meet_simd_group(unsigned value) {
  posted[running->simd_lane] = value;
  stop(kAtSimdMeeting);
  return published;
}

void fault(const char* what) {
  the_fault = what;
  stop(kFaulted);
}

const char* run_groups(const EmulatedKernel& kernel, const Binding* bindings, unsigned groups_x,
                       unsigned groups_y, unsigned threads, unsigned simd_width) {
  the_kernel = &kernel, the_bindings = bindings, the_fault = nullptr;
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | 0x8040);  // as on Apple's GPUs, a subnormal float is 0
  for (unsigned y = 0; y < groups_y; ++y) {
    for (unsigned x = groups_x; x-- > 0 && the_fault == nullptr;) run_group(x, y, threads, simd_width);
  }
  _mm_setcsr(mode);
  return the_fault;
}
