#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace llamacore {

// Memory that a thread will probably read soon. It is only prefetched, so it need not exist any more.
struct Upcoming {
  uintptr_t start = 0, end = 0;
};

// Persistent workers for one caller at a time. They spin briefly between jobs, and then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }

  // Calls work(first, end, thread) on ranges that cover the items below `count`, and rethrows an exception
  // from any of them. The caller is thread 0. It never waits for a worker that has not begun, so one that is
  // descheduled costs little.
  template <class Work>
  void run_ranges(int count, const Work& work) {
    dispatch(count, &work, [](const void* erased, int first, int end, int thread) {
      (*static_cast<const Work*>(erased))(first, end, thread);
    });
  }

  // The same with work(item, thread).
  template <class Work>
  void run(int count, const Work& work) {
    run_ranges(count, [&](int first, int end, int thread) {
      for (int item = first; item < end; ++item) work(item, thread);
    });
  }

  // After the next job, each worker prefetches its own range while it waits.
  void expect(std::span<const Upcoming> by_thread);

 private:
  using Call = void (*)(const void* work, int first, int end, int thread);
  class Workers;

  void dispatch(int count, const void* work, Call call);
  void abandon_inherited_workers();

  int threads_;
  int64_t process_ = 0;
  std::unique_ptr<Workers> workers_;
};

}  // namespace llamacore
