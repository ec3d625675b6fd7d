// Paths and names are UTF-8, and go to the system's wide functions.
#define WIN32_LEAN_AND_MEAN
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/bits.h"
#include "base/error.h"
#include "base/platform.h"

namespace llamacore {
namespace {

constexpr size_t kPage = 4096;

std::wstring wide(const std::string& name) {
  std::wstring out(name.size(), L'\0');
  const auto size = static_cast<int>(name.size());
  out.resize(MultiByteToWideChar(CP_UTF8, 0, name.data(), size, out.data(), size));
  return out;
}

[[noreturn]] void fail_on(const std::string& path) {
  const DWORD error = GetLastError();
  if (error == ERROR_NOT_ENOUGH_MEMORY) fail<OutOfMemoryError>("no address space left to map ", path);
  if (error == ERROR_SHARING_VIOLATION)
    fail<ModelFileError>(path, " is being written or is locked by another program. Let that finish first");
  if (error == ERROR_FILE_NOT_FOUND || error == ERROR_PATH_NOT_FOUND || error == ERROR_INVALID_NAME)
    throw OsError(ENOENT, path);
  throw OsError(error == ERROR_ACCESS_DENIED ? EACCES : EIO, path);
}

HANDLE handle_of(intptr_t descriptor) { return std::bit_cast<HANDLE>(descriptor); }
uint64_t joined(DWORD high, DWORD low) { return uint64_t{high} << 32 | low; }

}  // namespace

void Unmap::operator()(uint8_t* start) const {
  if (UnmapViewOfFile(start) == 0) VirtualFree(start, 0, MEM_RELEASE);
}

Memory allocate(size_t bytes) {
  bytes = round_up(std::max<size_t>(bytes, 1), kPage);
  void* start = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (start == nullptr) fail<OutOfMemoryError>("the system refused ", bytes, " bytes of memory");
  return {static_cast<uint8_t*>(start), Unmap{bytes}};
}

// A process may lock only as much as its least working set.
void lock_in_memory(const uint8_t* start, size_t bytes) {
  SIZE_T least = 0, most = 0;
  const size_t more = bytes + 256 * kPage;
  if (GetProcessWorkingSetSize(GetCurrentProcess(), &least, &most) == 0 ||
      SetProcessWorkingSetSize(GetCurrentProcess(), least + more, most + more) == 0 ||
      VirtualLock(const_cast<uint8_t*>(start), bytes) == 0) {
    fail<OutOfMemoryError>("cannot lock ", bytes,
                           " bytes of weights in memory: the working set cannot grow past ", least,
                           " bytes. Free some memory, or do without mlock");
  }
}

int64_t process_id() { return GetCurrentProcessId(); }

// Windows enables AMX for a thread when it first uses it.
bool system_allows(Feature feature) {
  constexpr DWORD kDotProduct = 43, kI8mm = 66;
  return feature == Feature::kAmx ||
         IsProcessorFeaturePresent(feature == Feature::kI8mm ? kI8mm : kDotProduct) != 0;
}

int performance_cores() {
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, nullptr, &bytes);
  std::vector<uint64_t> records(ceil_div<size_t>(bytes, sizeof(uint64_t)));
  const auto at = [&](size_t offset) {
    return reinterpret_cast<SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX*>(
        reinterpret_cast<char*>(records.data()) + offset);
  };
  if (bytes == 0 || GetLogicalProcessorInformationEx(RelationProcessorCore, at(0), &bytes) == 0) return 0;
  // A core's efficiency class follows its flags. Older headers have no name for it. The highest is the
  // fastest.
  std::vector<BYTE> classes;
  for (size_t offset = 0; offset < bytes; offset += at(offset)->Size)
    classes.push_back(reinterpret_cast<const BYTE*>(&at(offset)->Processor)[1]);
  return static_cast<int>(std::ranges::count(classes, std::ranges::max(classes)));
}

size_t free_memory() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  return GlobalMemoryStatusEx(&status) != 0 ? status.ullAvailPhys : 0;
}

Library::Library(const std::string& name) : handle_(LoadLibraryW(wide(name).c_str())) {
  if (handle_ == nullptr) error_ = text(name, ": Windows error ", GetLastError());
}

void* Library::symbol(const char* name) const {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle_), name));
}

File::File(std::string path) : path_(std::move(path)) {
  if (path_.find('\0') != std::string::npos) fail<std::invalid_argument>("a path cannot hold a NUL");
  // Others may rename or delete the file, as elsewhere. They may not write to it, since Windows may report
  // the new time only once the writer has closed it. The last flag lets a folder open, to be named as one.
  HANDLE file = CreateFileW(wide(path_).c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr,
                            OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  if (file == INVALID_HANDLE_VALUE) fail_on(path_);
  descriptor_ = std::bit_cast<intptr_t>(file);
  try {
    if (GetFileType(file) != FILE_TYPE_DISK)
      fail<ModelFileError>(path_, " is not a regular file. Save it to disk first");
    BY_HANDLE_FILE_INFORMATION status{};
    if (GetFileInformationByHandle(file, &status) == 0) fail_on(path_);
    if ((status.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0) throw OsError(EISDIR, path_);
    std::tie(size_, modified_) = stamp();
    if (size_ == 0) return;
    const std::unique_ptr<void, decltype(&CloseHandle)> section(
        CreateFileMappingW(file, nullptr, PAGE_READONLY, 0, 0, nullptr), CloseHandle);
    void* start = section ? MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, 0) : nullptr;
    if (start == nullptr) fail_on(path_);
    mapping_ = Memory(static_cast<uint8_t*>(start), Unmap{size_});
  } catch (...) {
    CloseHandle(file);
    throw;
  }
}

File::~File() { CloseHandle(handle_of(descriptor_)); }

void File::read(uint8_t* out, size_t offset, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    OVERLAPPED place{};
    place.Offset = static_cast<DWORD>(offset + done),
    place.OffsetHigh = static_cast<DWORD>((offset + done) >> 32);
    DWORD got = 0;
    const auto wanted = static_cast<DWORD>(std::min<size_t>(bytes - done, 1U << 30));
    if (ReadFile(handle_of(descriptor_), out + done, wanted, &got, &place) == 0 &&
        GetLastError() != ERROR_HANDLE_EOF)
      fail_on(path_);
    if (got == 0) changed();
    done += got;
  }
  check_unchanged();
}

void File::request(const uint8_t* start, size_t bytes) const {
  WIN32_MEMORY_RANGE_ENTRY range{mapping_.get() + (start - data()), bytes};
  PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

// Unlocking pages that are not locked takes them out of the working set.
void File::release() const { VirtualUnlock(mapping_.get(), size_); }

std::pair<size_t, int64_t> File::stamp() const {
  BY_HANDLE_FILE_INFORMATION status{};
  if (GetFileInformationByHandle(handle_of(descriptor_), &status) == 0) return {};
  return {joined(status.nFileSizeHigh, status.nFileSizeLow),
          joined(status.ftLastWriteTime.dwHighDateTime, status.ftLastWriteTime.dwLowDateTime)};
}

// Windows lets nobody truncate a mapped file, so there is no fault to recover from.
void File::guard_mapping() const { check_unchanged(); }
MappedRead::MappedRead(const File* /*file*/) {}
MappedRead::~MappedRead() = default;

}  // namespace llamacore
