// What the GPU back end needs of a driver. Work runs in the order of submission, from any thread.
// A failure is a DeviceError, or an OutOfMemoryError. Queued work may fail later, and the thread that
// submitted it is then told, at the latest by `read` or `wait`. So whatever must outlast a failed step is
// followed by a wait.
#pragma once

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "base/platform.h"

namespace llamacore {

struct DeviceInfo {
  void* handle = nullptr;  // the driver's
  std::string name, driver;
  bool gpu = false;
  bool shares_memory = false;  // with the host
  size_t memory = 0, largest_buffer = 0;
  int units = 1;  // compute units, such as NVIDIA's SMs
  // What tuned kernels may use: NVIDIA's instructions, and operations across a SIMD group.
  bool tensor_cores = false;
  bool warpgroups = false;  // Hopper's wgmma, which only CUDA reaches
  bool simd_sums = false, simd_matrices = false;
  int ptx = 0;  // ten times the compute capability whose instructions they use, on NVIDIA's GPUs

  void allow_nvidia(int capability) {
    simd_sums = capability >= 61, tensor_cores = capability >= 75;
    ptx = simd_sums ? capability : 0;
  }
};

class DeviceMemory {
 public:
  DeviceMemory(size_t size, std::atomic<size_t>& used) : bytes(size), used_(used) { used_ += bytes; }
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  // Work that is already queued may still use it.
  virtual ~DeviceMemory() { used_ -= bytes; }

  const size_t bytes;

 private:
  std::atomic<size_t>& used_;
};

// A file among the kernel sources, which has a kernel of the same name.
struct Program {
  std::string name;
  int threads = 0;
  std::string defines = {};  // NOLINT(readability-redundant-member-init): it may be left out
  bool tuned = false;        // it may use the device's own instructions
  int shared_bytes = 0;      // allocated at launch, as more than 48 KB must be
  int least_groups = 0;  // that one of NVIDIA's multiprocessors must hold at once, which bounds the registers

  std::string key() const;
};

// The program's definitions, the driver's file of macros and the kernel, with what they include.
std::string source_of(const Program& program, std::string_view macros);

struct Kernel {
  Kernel(void* compiled, int thread_count) : handle(compiled), threads(thread_count) {}

  void* const handle;  // the driver's
  const size_t threads;
};

// out[tokens][rows] = in[tokens][cols] weights[rows][cols]ᵀ, in float32. Offsets are in floats.
struct Sgemm {
  DeviceMemory *out, *in, *weights;
  size_t out_offset, in_offset;
  int tokens, rows, cols;
  int out_width;
  bool add;
};

class Device {
 public:
  Device(DeviceInfo info, const std::filesystem::path& cache_folder);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }
  size_t used_bytes() const { return used_; }

  // What other programs and this one leave, as far as the driver can tell.
  virtual size_t free_memory() { return info_.memory; }
  virtual std::shared_ptr<DeviceMemory> allocate(size_t bytes) = 0;
  // Memory on the host that `read` fills faster than any other. Null if the driver has none to give.
  virtual std::shared_ptr<uint8_t> allocate_pinned(size_t /*bytes*/) { return nullptr; }
  // `from` is free again when this returns.
  virtual void write(DeviceMemory& to, size_t offset, const void* from, size_t bytes) = 0;
  virtual void read(void* to, const DeviceMemory& from, size_t offset, size_t bytes) = 0;
  virtual void copy(DeviceMemory& to, size_t to_offset, const DeviceMemory& from, size_t offset,
                    size_t bytes) = 0;

  // Compiled once, and kept.
  Kernel& kernel(const Program& program);
  // Compiles them side by side, if the driver can. A failure waits for `kernel`.
  void compile_ahead(std::span<const Program> programs);
  size_t kernel_count() const { return kernel_count_; }
  // Returns what `test` returned when it first passed under this name. A test fails by throwing.
  uint64_t test_once(const std::string& name, const std::function<uint64_t()>& test);
  // The kernel's parameters are the buffers, of which unused ones may be null, and then one struct.
  // Metal lets no buffer be given twice.
  virtual void launch(Kernel& kernel, size_t groups_x, size_t groups_y,
                      std::initializer_list<DeviceMemory*> buffers, std::span<const std::byte> args) = 0;
  // As in Ops.
  virtual void pace() = 0;
  virtual void wait() = 0;

  // Why there is no library for `sgemm`, or nothing.
  virtual std::string sgemm_obstacle() { return "CLBlast runs only through OpenCL"; }
  virtual void sgemm(const Sgemm& /*gemm*/) {}

  // A cache on disk for this device and driver. An entry that is damaged or cannot be written is only
  // missing, and a missing one is empty.
  std::string recall(const std::string& key) const;
  void remember(const std::string& key, const std::string& bytes) const;

 protected:
  // Up to this size a write is copied and queued. A larger one waits, so that such copies do not pile up.
  static constexpr size_t kMostQueuedBytes = size_t{1} << 20;

  virtual void* compile(const Program& program) = 0;
  virtual bool compiles_in_parallel() const { return false; }

  std::atomic<size_t> used_ = 0;

 private:
  struct Compiled {
    std::unique_ptr<Kernel> kernel;
    std::string error;  // why there is none
    std::atomic<bool> tried = false;
    std::mutex mutex;
  };

  DeviceInfo info_;
  std::filesystem::path cache_folder_;
  std::mutex kernel_mutex_, compiler_mutex_;  // two, so that one model runs while another compiles
  std::map<std::string, Compiled> kernels_;
  std::map<std::string, uint64_t> passed_;
  std::atomic<size_t> kernel_count_ = 0;
};

// A driver's threads and handles do not survive a fork. `enter_driver` comes before any use of one, and
// throws DeviceError if they are inherited.
void enter_driver();
bool drivers_inherited();

// Opens the library that the environment variable names, or else the system's.
Library driver_library(const char* variable, const char* on_linux, const char* on_macos,
                       const char* on_windows);

uint64_t hash_of(std::string_view bytes);

// The first error in a compiler's log, on one line.
std::string first_error(std::string log);

// A scratch buffer that grows to the largest size asked for. Growing loses its contents.
class DeviceBuffer {
 public:
  DeviceMemory* get(Device& device, size_t bytes) {
    if (!memory_ || memory_->bytes < bytes) {
      memory_ = nullptr;
      memory_ = device.allocate(bytes < kLeast ? kLeast : bytes);
    }
    return memory_.get();
  }
  DeviceMemory* last() const { return memory_.get(); }

 private:
  static constexpr size_t kLeast = 1 << 16;

  std::shared_ptr<DeviceMemory> memory_;
};

}  // namespace llamacore
