// All that the engine asks of the operating system.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "base/error.h"

namespace llamacore {

#if defined(__APPLE__)
constexpr bool kOnMacOs = true, kOnWindows = false;
#elif defined(_WIN32)
constexpr bool kOnMacOs = false, kOnWindows = true;
#else
constexpr bool kOnMacOs = false, kOnWindows = false;
#endif

struct Unmap {
  size_t bytes = 0;
  void operator()(uint8_t* start) const;
};

// Whole pages of address space, given back to the system when dropped.
using Memory = std::unique_ptr<uint8_t, Unmap>;

// Zeroed memory that costs nothing until it is touched. Throws OutOfMemoryError.
Memory allocate(size_t bytes);

// Keeps the range in RAM for as long as it is mapped. Throws OutOfMemoryError, naming the limit.
void lock_in_memory(const uint8_t* start, size_t bytes);

int64_t process_id();

// What a processor may have, where only the system can tell or must agree.
enum class Feature : uint8_t { kAmx, kDotProduct, kI8mm };
bool system_allows(Feature feature);

// Each is 0 on Linux, where the package reads them from the same files as a container's limits.
int performance_cores();
size_t free_memory();

// A shared library, which stays loaded until the process ends.
class Library {
 public:
  explicit Library(const std::string& name);

  explicit operator bool() const { return handle_ != nullptr; }
  // Why it did not load.
  const std::string& error() const { return error_; }
  // Returns whether the library has the function.
  template <class Function>
  bool find(Function*& function, const char* name) const {
    function = handle_ != nullptr ? reinterpret_cast<Function*>(symbol(name)) : nullptr;
    return function != nullptr;
  }

 private:
  void* symbol(const char* name) const;

  void* handle_;
  std::string error_;
};

// A read-only file, mapped whole. A path is the system's bytes, or UTF-8 on Windows.
//
// Another process may truncate or overwrite it at any time, which must end as a ModelFileError. `read` sees
// to that by itself. The mapping is only for where a copy would be too slow, and is read in three steps:
// `guard_mapping`, the reads, each inside a MappedRead, and `check_unchanged` before any result is used.
class File {
 public:
  explicit File(std::string path);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& path() const { return path_; }
  const uint8_t* data() const { return mapping_.get(); }
  size_t size() const { return size_; }

  // Copies without touching the mapping, so the file's pages do not count towards this process.
  void read(uint8_t* out, size_t offset, size_t bytes) const;

  // Starts to read a part of the mapping from the disk. Left to its faults, the system would read it piece by
  // piece, and its neighbours with it.
  void request(const uint8_t* start, size_t bytes) const;
  // Takes the pages that were read out of this process. They stay in the system's cache, and can be read
  // again.
  void release() const;

  void guard_mapping() const;
  void check_unchanged() const {
    if (lost_ || rewritten()) changed();
  }

 private:
  friend class MappedRead;

  // The size and the time of the last change, now. Zeros if the system cannot tell.
  std::pair<size_t, int64_t> stamp() const;
  bool rewritten() const { return stamp() != std::pair(size_, modified_); }
  [[noreturn]] void changed() const {
    fail<ModelFileError>(path_,
                         " changed while it was in use, or can no longer be read. Open the model again");
  }

  std::string path_;
  intptr_t descriptor_ = -1;
  size_t size_ = 0;
  int64_t modified_ = 0;
  Memory mapping_;
  mutable std::atomic<bool> lost_ = false;  // a read of the mapping faulted, and zeros have taken its place
};

// A scope in which this thread reads a file's mapping. If the file is gone from under it, the reads give
// zeros where they would have raised SIGBUS. `file` may be null.
class MappedRead {
 public:
  explicit MappedRead(const File* file);
  ~MappedRead();
  MappedRead(const MappedRead&) = delete;
  MappedRead& operator=(const MappedRead&) = delete;

  // For the signal handler: whether the fault was such a read, which can now go on.
  static bool recover(const void* address, bool raised_again);
};

}  // namespace llamacore
