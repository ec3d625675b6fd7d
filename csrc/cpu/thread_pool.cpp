#include "cpu/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/float_mode.h"
#include "base/platform.h"

namespace llamacore {
namespace {

// Long enough to bridge the caller's work between two steps.
constexpr auto kSpin = std::chrono::microseconds(1000);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A place to wait for a condition on sequentially consistent atomics.
class Signal {
 public:
  template <class Ready>
  void wait(const Ready& ready) {
    const auto start = std::chrono::steady_clock::now();
    do {
      for (int i = 0; i < 256; ++i) {
        if (ready()) return;
        relax();
      }
      std::this_thread::yield();  // the thread that we wait for may need this core
    } while (std::chrono::steady_clock::now() - start < kSpin);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// A thread's share of a job. Its owner starts on it, and others help when they run out.
class alignas(128) Share {
 public:
  void assign(int first, int end) { range_ = Range{first, end}; }

  // Takes half of what is left, so that the last pieces are small.
  bool take(int& first, int& end) {
    for (Range left = range_; left.first < left.end;) {
      first = left.first;
      end = first + (left.end - first + 1) / 2;
      if (range_.compare_exchange_weak(left, Range{end, left.end})) return true;
    }
    return false;
  }

 private:
  struct alignas(8) Range {
    int first, end;
  };
  std::atomic<Range> range_{Range{0, 0}};
};

// A worker's Upcoming. A torn one costs only time.
class alignas(128) Forecast {
 public:
  void post(Upcoming range) {
    start_.store(range.start, std::memory_order_relaxed);
    end_.store(range.end, std::memory_order_relaxed);
  }

  void collect(Upcoming& range) {
    if (const uintptr_t end = end_.exchange(0, std::memory_order_relaxed))
      range = {start_.load(std::memory_order_relaxed), end};
  }

 private:
  std::atomic<uintptr_t> start_ = 0, end_ = 0;
};

// About as many lines as a core can wait for at once.
void prefetch_some(Upcoming& range) {
  for (int line = 0; line < 16 && range.start < range.end; ++line, range.start += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(range.start));  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

class ThreadPool::Workers {
 public:
  explicit Workers(int threads) : shares_(threads), forecasts_(threads) {
    threads_.reserve(threads);
    try {
      for (int thread = 1; thread < threads; ++thread)
        threads_.emplace_back([this, thread] { serve(thread); });
    } catch (const std::exception& error) {
      stop();
      fail<OutOfMemoryError>("cannot start ", threads, " threads (", error.what(), "). Ask for fewer");
    }
  }
  ~Workers() { stop(); }
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  void run(int count, const void* work, Call call) {
    work_ = work;
    call_ = call;
    unfinished_ = count;
    const auto edge = [&](size_t i) { return static_cast<int>(count * i / shares_.size()); };
    for (size_t i = 0; i < shares_.size(); ++i) shares_[i].assign(edge(i), edge(i + 1));
    ++job_;
    posted_.notify();
    help(0);
    finished_.wait([this] { return unfinished_ == 0; });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void expect(std::span<const Upcoming> by_thread) {
    for (size_t thread = 1; thread < by_thread.size(); ++thread) forecasts_[thread].post(by_thread[thread]);
  }

 private:
  void stop() {
    stopping_ = true;
    ++job_;
    posted_.notify();
    for (std::thread& worker : threads_) worker.join();
  }

  void serve(int thread) {
    const FloatMode mode;
    Upcoming upcoming;
    for (uint64_t seen = 0;; help(thread)) {
      forecasts_[thread].collect(upcoming);
      posted_.wait([&] {
        if (job_ != seen) return true;
        prefetch_some(upcoming);
        return false;
      });
      seen = job_;
      if (stopping_) return;
    }
  }

  // A job cannot end while a piece of it is taken, so work_ and call_ are safe to read after a take.
  void help(int thread) {
    int done = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(thread + i) % shares_.size()];
      for (int first = 0, end = 0; share.take(first, end); done += end - first) {
        try {
          call_(work_, first, end, thread);
        } catch (...) {
          const std::scoped_lock lock(error_mutex_);
          error_ = std::current_exception();
        }
      }
    }
    if (done != 0 && unfinished_.fetch_sub(done) == done) finished_.notify();
  }

  std::vector<Share> shares_;
  std::vector<Forecast> forecasts_;
  std::vector<std::thread> threads_;
  const void* work_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> job_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  Signal posted_, finished_;
  std::mutex error_mutex_;
  std::exception_ptr error_;
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  if (threads < 1) fail<std::invalid_argument>("threads must be at least 1, not ", threads);
}

ThreadPool::~ThreadPool() { abandon_inherited_workers(); }

// A forked child has the workers' memory but none of their threads, so it can neither use nor join them.
void ThreadPool::abandon_inherited_workers() {
  const int64_t process = process_id();
  if (std::exchange(process_, process) != process) std::ignore = workers_.release();
}

void ThreadPool::expect(std::span<const Upcoming> by_thread) {
  if (workers_) workers_->expect(by_thread);
}

void ThreadPool::dispatch(int count, const void* work, Call call) {
  if (count <= 1 || threads_ == 1) return call(work, 0, count, 0);
  abandon_inherited_workers();
  if (!workers_) workers_ = std::make_unique<Workers>(threads_);
  workers_->run(count, work, call);
}

}  // namespace llamacore
