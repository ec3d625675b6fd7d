// A CUDA device's memory, stream and kernels.
#include "cuda/device.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/compiler.h"

namespace llamacore::cuda {
namespace {

// The calling thread's own context comes back afterwards, or its other libraries would change their device.
class InContext {
 public:
  explicit InContext(Handle context) : pop_(api().CtxPopCurrent_v2) {
    check(api().CtxPushCurrent_v2(context), "entering the context");
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    Handle popped = nullptr;
    pop_(&popped);
  }

 private:
  int (*pop_)(Handle*);
};

}  // namespace

// With the queue's lock.
void CudaDevice::report_lost_launches() {
  if (untold_.erase(std::this_thread::get_id()) != 0) std::rethrow_exception(failure_);
}

// Submits the pending launches, and then does `work`. Without `doing`, a failure waits for a later call.
template <class Work>
void CudaDevice::after_launches(const char* doing, const Work& work) {
  const InContext scope(context_);
  {
    const std::scoped_lock lock(queue_mutex_);
    try {
      queue_.submit(stream_);
    } catch (const std::runtime_error&) {
      failure_ = std::current_exception();
      untold_.merge(launchers_);
    }
    launchers_.clear();
    if (doing != nullptr) report_lost_launches();
  }
  check(work(), doing);
}

// Frees something once the queued work no longer needs it.
void CudaDevice::release(const std::function<void()>& free) noexcept {
  try {
    after_launches(nullptr, [&] {
      api().StreamSynchronize(stream_);
      free();
      return 0;
    });
  } catch (...) {  // NOLINT(bugprone-empty-catch): after a fork or a lost context, nothing can be freed
  }
}

class CudaDevice::Buffer final : public DeviceMemory {
 public:
  Buffer(CudaDevice& device, Address start, size_t size)
      : DeviceMemory(size, device.used_), address(start), device_(device) {}
  ~Buffer() override {
    device_.release([&] { api().MemFree_v2(address); });
  }

  const Address address;

 private:
  CudaDevice& device_;
};

Address CudaDevice::address_of(const DeviceMemory& memory) {
  return static_cast<const Buffer&>(memory).address;
}

CudaDevice::CudaDevice(const DeviceInfo& info, const std::filesystem::path& cache_folder)
    : Device(info, cache_folder), found_(*static_cast<const Found*>(info.handle)) {
  check(api().DevicePrimaryCtxRetain(&context_, found_.device), "opening the device");
  const InContext scope(context_);
  check(api().StreamCreate(&stream_, kNonBlockingStream), "making a stream");
  for (Handle& marker : markers_) check(api().EventCreate(&marker, kUntimedEvent), "making an event");
}

size_t CudaDevice::free_memory() {
  const InContext scope(context_);
  size_t free = 0, all = 0;
  check(api().MemGetInfo_v2(&free, &all), "asking for the free memory");
  return free;
}

std::shared_ptr<DeviceMemory> CudaDevice::allocate(size_t bytes) {
  const InContext scope(context_);
  Address address = 0;
  const int status = api().MemAlloc_v2(&address, bytes);
  if (status == kOutOfMemory)
    fail<OutOfMemoryError>("the device refused ", bytes, " bytes of memory beside the ", used_.load(),
                           " in use");
  check(status, "allocating memory");
  return std::make_shared<Buffer>(*this, address, bytes);
}

std::shared_ptr<uint8_t> CudaDevice::allocate_pinned(size_t bytes) {
  const InContext scope(context_);
  uint8_t* start = nullptr;
  if (api().MemAllocHost_v2(&start, bytes) != 0) return nullptr;
  return {start, [this](uint8_t* pinned) { release([&] { api().MemFreeHost(pinned); }); }};
}

// The driver has copied pageable memory by the time that it returns. An upload overtakes launches that cannot
// notice it, which then stay in one graph with those after it.
void CudaDevice::write(DeviceMemory& to, size_t offset, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const auto upload = [&] { return api().MemcpyHtoDAsync_v2(address_of(to) + offset, from, bytes, stream_); };
  std::unique_lock lock(queue_mutex_);
  const bool overtakes = bytes <= kMostQueuedBytes && !queue_.needs(address_of(to));
  lock.unlock();
  if (!overtakes) return after_launches("an upload", upload);
  const InContext scope(context_);
  check(upload(), "an upload");
}

void CudaDevice::read(void* to, const DeviceMemory& from, size_t offset, size_t bytes) {
  if (bytes == 0) return;
  after_launches("a download",
                 [&] { return api().MemcpyDtoHAsync_v2(to, address_of(from) + offset, bytes, stream_); });
  wait();
}

void CudaDevice::copy(DeviceMemory& to, size_t to_offset, const DeviceMemory& from, size_t offset,
                      size_t bytes) {
  after_launches("a copy", [&] {
    return api().MemcpyDtoDAsync_v2(address_of(to) + to_offset, address_of(from) + offset, bytes, stream_);
  });
}

void CudaDevice::launch(Kernel& kernel, size_t groups_x, size_t groups_y,
                        std::initializer_list<DeviceMemory*> buffers, std::span<const std::byte> args) {
  enter_driver();
  Launch made{static_cast<const Function*>(kernel.handle),
              {static_cast<unsigned>(groups_x), static_cast<unsigned>(groups_y)},
              0,
              {},
              {}};
  if (buffers.size() > made.buffers.size() || args.size() > made.args.size())
    fail<std::logic_error>("a kernel has too many parameters");
  for (const DeviceMemory* buffer : buffers)
    made.buffers[made.buffer_count++] = buffer != nullptr ? address_of(*buffer) : 0;
  std::ranges::copy(args, made.args.begin());
  std::unique_lock lock(queue_mutex_);
  report_lost_launches();  // or this one could follow indexes that those never wrote
  launchers_.insert(std::this_thread::get_id());
  const bool full = queue_.add(made);
  lock.unlock();
  if (full) after_launches("a launch", [] { return 0; });
}

void CudaDevice::pace() {
  const unsigned latest = paces_++ % 2;
  after_launches("a kernel", [&] {
    const int status = api().EventRecord(markers_[latest], stream_);
    return status != 0 ? status : api().EventSynchronize(markers_[1 - latest]);
  });
}

void CudaDevice::wait() {
  after_launches("a kernel", [&] { return api().StreamSynchronize(stream_); });
  const std::scoped_lock lock(queue_mutex_);
  queue_.restart();
}

void* CudaDevice::compile(const Program& program) {
  // A kernel's own name may be that of one of CUDA's functions, such as `norm`.
  const std::string name = program.name + "_kernel";
  const int ptx = program.tuned ? info().ptx : 0;
  const bool overlaps = info().ptx >= 90;
  const std::string source =
      text("#define ", program.name, " ", name, "\n#define PTX ", ptx, "\n#define OVERLAPS ", overlaps, "\n",
           source_of(program, "cuda_macros.cl"));
  std::string binary = recall(source);
  if (binary.empty()) remember(source, binary = compile_cubin(source, found_.capability));

  const InContext scope(context_);
  Function function{nullptr, static_cast<unsigned>(program.threads),
                    static_cast<unsigned>(program.shared_bytes),
                    overlaps && source.find("AWAIT_INPUTS;") != std::string::npos};
  Handle module = nullptr;
  check(api().ModuleLoadData(&module, binary.data()), "loading a kernel");
  check(api().ModuleGetFunction(&function.handle, module, name.c_str()), "loading a kernel");
  check(api().FuncSetAttribute(function.handle, kMostDynamicSharedBytes, program.shared_bytes),
        "reserving shared memory");
  const std::scoped_lock lock(queue_mutex_);
  return &functions_.emplace_back(function);
}

}  // namespace llamacore::cuda
