#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#if defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>

#include "base/bits.h"
#include "base/error.h"
#include "base/platform.h"

namespace llamacore {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

int64_t modified_at(const struct stat& status) {
#ifdef __APPLE__
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

uint8_t* map_zeros(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail<OutOfMemoryError>("the system refused ", bytes, " bytes of memory");
  return static_cast<uint8_t*>(start);
}

// The file whose mapping this thread is reading. A shared library's `thread_local` may allocate on first use,
// which a signal handler must not.
const pthread_key_t file_in_use = []() noexcept {
  pthread_key_t key{};
  pthread_key_create(&key, nullptr);
  return key;
}();

// A handler that was installed after ours, such as Python's faulthandler, would report our faults as fatal.
// So ours goes back on top before each pass. The other one still chains to ours, and to keep that from
// becoming a loop, each handler that we displace is reached through an entry point of its own.
struct Displaced {
  enum State : uint8_t { kFree, kClaimed, kReady };
  std::atomic<State> state = kFree;  // no lock, which a fork could leave held
  struct sigaction action{};
};
std::array<Displaced, 8> displaced;

void pass_on(const struct sigaction& next, siginfo_t* info, void* context) {
  if (next.sa_handler == SIG_IGN && (info->si_code == SI_USER || info->si_code < 0)) return;
  const bool fatal = next.sa_handler == SIG_DFL || next.sa_handler == SIG_IGN;
  if (fatal || (next.sa_flags & SA_RESETHAND) != 0) signal(SIGBUS, SIG_DFL);
  if (fatal) return static_cast<void>(raise(SIGBUS));
  (next.sa_flags & SA_SIGINFO) != 0 ? next.sa_sigaction(SIGBUS, info, context) : next.sa_handler(SIGBUS);
}

template <size_t Index>
void on_sigbus(int /*signal*/, siginfo_t* info, void* context) {
  const int error = errno;
  const bool ours = MappedRead::recover(info->si_addr, info->si_pid == getpid());
  errno = error;
  if (!ours) pass_on(displaced[Index].action, info, context);
}

constexpr std::array kHandlers{on_sigbus<0>, on_sigbus<1>, on_sigbus<2>, on_sigbus<3>,
                               on_sigbus<4>, on_sigbus<5>, on_sigbus<6>, on_sigbus<7>};

void install_sigbus_handler() {
  struct sigaction action{};
  sigaction(SIGBUS, nullptr, &action);
  if (std::ranges::count(kHandlers, action.sa_sigaction) != 0) return;
  for (size_t i = 0; i < displaced.size(); ++i) {
    Displaced& entry = displaced[i];
    if (auto free = Displaced::kFree; entry.state.compare_exchange_strong(free, Displaced::kClaimed))
      entry.action = action, entry.state = Displaced::kReady;
    if (entry.state != Displaced::kReady || entry.action.sa_handler != action.sa_handler) continue;
    // The displaced handler keeps the mask and the stack that it asked for.
    action.sa_sigaction = kHandlers[i];
    action.sa_flags = SA_SIGINFO | (action.sa_flags & (SA_ONSTACK | SA_NODEFER | SA_RESTART));
    sigaction(SIGBUS, &action, nullptr);
    return;
  }
}

}  // namespace

void Unmap::operator()(uint8_t* start) const { munmap(start, bytes); }

Memory allocate(size_t bytes) {
  bytes = round_up(std::max<size_t>(bytes, 1), static_cast<size_t>(sysconf(_SC_PAGESIZE)));
  if (bytes < kHugePage) return {map_zeros(bytes), Unmap{bytes}};

  // Huge pages fault in several times faster, and only an aligned range can have them.
  uint8_t* start = map_zeros(bytes + kHugePage);
  const size_t lead = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (lead != 0) munmap(start, lead);
  munmap(start + lead + bytes, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(start + lead, bytes, MADV_HUGEPAGE);
#endif
  return {start + lead, Unmap{bytes}};
}

void lock_in_memory(const uint8_t* start, size_t bytes) {
  if (mlock(start, bytes) == 0) return;
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  fail<OutOfMemoryError>("cannot lock ", bytes, " bytes of weights in memory: RLIMIT_MEMLOCK is ",
                         limit.rlim_cur == RLIM_INFINITY ? "unlimited" : text(limit.rlim_cur, " bytes"),
                         ". Raise it with `ulimit -l`, free some memory, or do without mlock");
}

// It is asked for at every launch of a kernel, and getpid is a system call.
int64_t process_id() {
  static constinit std::atomic<pid_t> known = 0;
  if (known == 0 && pthread_atfork(nullptr, nullptr, [] { known = getpid(); }) == 0) known = getpid();
  return known != 0 ? known.load() : getpid();
}

#if defined(__APPLE__)
namespace {

// 0 if unknown. The shorter numbers fill the low bytes.
size_t system_number(const char* name) {
  size_t value = 0, bytes = sizeof value;
  return sysctlbyname(name, &value, &bytes, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

bool system_allows(Feature feature) {
  if (feature == Feature::kAmx) return false;
  return system_number(feature == Feature::kI8mm ? "hw.optional.arm.FEAT_I8MM"
                                                 : "hw.optional.arm.FEAT_DotProd") != 0;
}

int performance_cores() {
  const size_t fast = system_number("hw.perflevel0.physicalcpu");
  return static_cast<int>(fast != 0 ? fast : system_number("hw.physicalcpu"));
}

// The level is the percentage that the system could free.
size_t free_memory() { return system_number("hw.memsize") / 100 * system_number("kern.memorystatus_level"); }
#else
bool system_allows(Feature feature) {
#if defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return feature == Feature::kAmx && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  constexpr unsigned kDotProduct = 1U << 20, kI8mm = 1U << 13;  // on ARM64
  return feature == Feature::kI8mm
             ? (getauxval(AT_HWCAP2) & kI8mm) != 0
             : feature == Feature::kDotProduct && (getauxval(AT_HWCAP) & kDotProduct) != 0;
#endif
}

int performance_cores() { return 0; }
size_t free_memory() { return 0; }
#endif

Library::Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) error_ = dlerror();
}

void* Library::symbol(const char* name) const { return dlsym(handle_, name); }

File::File(std::string path) : path_(std::move(path)) {
  if (path_.find('\0') != std::string::npos) fail<std::invalid_argument>("a path cannot hold a NUL");
  const int file = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe must not block
  if (file < 0) throw OsError(errno, path_);
  descriptor_ = file;
  try {
    struct stat status{};
    if (fstat(file, &status) != 0) throw OsError(errno, path_);
    if (S_ISDIR(status.st_mode)) throw OsError(EISDIR, path_);
    if (!S_ISREG(status.st_mode))
      fail<ModelFileError>(path_, " is not a regular file. Save it to disk first");
    size_ = static_cast<size_t>(status.st_size);
    modified_ = modified_at(status);
    if (size_ == 0) return;
    void* start = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file, 0);
    if (start == MAP_FAILED && errno == ENOMEM)
      fail<OutOfMemoryError>("no address space left to map ", path_);
    if (start == MAP_FAILED) throw OsError(errno, path_);
    mapping_ = Memory(static_cast<uint8_t*>(start), Unmap{size_});
  } catch (...) {
    close(file);
    throw;
  }
}

File::~File() { close(static_cast<int>(descriptor_)); }

void File::read(uint8_t* out, size_t offset, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(static_cast<int>(descriptor_), out + done, bytes - done, static_cast<off_t>(offset + done));
    if (got == 0) changed();
    if (got < 0 && errno != EINTR) throw OsError(errno, path_);
    if (got > 0) done += static_cast<size_t>(got);
  }
  check_unchanged();
}

void File::request(const uint8_t* start, size_t bytes) const {
  constexpr size_t kPiece = size_t{128} << 10;  // Linux cuts a request short at the disk's read-ahead
  const size_t first = start - data(), end = first + bytes;
  for (size_t at = first - first % sysconf(_SC_PAGESIZE); at < end; at += kPiece)
    madvise(mapping_.get() + at, std::min(kPiece, end - at), MADV_WILLNEED);
}

void File::release() const { madvise(mapping_.get(), size_, MADV_DONTNEED); }

std::pair<size_t, int64_t> File::stamp() const {
  struct stat status{};
  if (fstat(static_cast<int>(descriptor_), &status) != 0) return {};
  return {status.st_size, modified_at(status)};
}

void File::guard_mapping() const {
  check_unchanged();
  install_sigbus_handler();
}

MappedRead::MappedRead(const File* file) { pthread_setspecific(file_in_use, file); }
MappedRead::~MappedRead() { pthread_setspecific(file_in_use, nullptr); }

// A handler that was installed in the middle of a pass sees the fault first, and may raise it again without
// its address.
bool MappedRead::recover(const void* address, bool raised_again) {
  const auto* file = static_cast<const File*>(pthread_getspecific(file_in_use));
  if (file == nullptr) return false;
  const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(file->data());
  if (offset >= file->size_ && !(raised_again && file->rewritten())) return false;
  file->lost_ = true;
  return mmap(file->mapping_.get(), file->size_, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
         MAP_FAILED;
}

}  // namespace llamacore
