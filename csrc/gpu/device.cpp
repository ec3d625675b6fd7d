#include "gpu/device.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <future>
#include <sstream>

#include "base/error.h"

namespace llamacore {
namespace {

constexpr size_t kMostLogBytes = 300;

std::atomic<int64_t> driver_process = 0;

std::string digest(std::string_view bytes) { return text(hash_of(bytes)); }

}  // namespace

// FNV-1a
uint64_t hash_of(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return hash;
}

std::string Program::key() const { return text(name, threads, tuned, least_groups, defines); }

Device::Device(DeviceInfo info, const std::filesystem::path& cache_folder)
    : info_(std::move(info)), cache_folder_(cache_folder) {}

Kernel& Device::kernel(const Program& program) {
  enter_driver();
  std::unique_lock finding(kernel_mutex_);
  Compiled& compiled = kernels_[program.key()];
  finding.unlock();
  if (!compiled.tried) {
    const std::scoped_lock lock(compiles_in_parallel() ? compiled.mutex : compiler_mutex_);
    try {
      if (!compiled.tried) {
        compiled.kernel = std::make_unique<Kernel>(compile(program), program.threads);
        ++kernel_count_;
      }
    } catch (const DeviceError& error) {
      compiled.error = error.what();
    }
    compiled.tried = true;
  }
  if (!compiled.kernel) fail<DeviceError>(compiled.error);
  return *compiled.kernel;
}

void Device::compile_ahead(std::span<const Program> programs) {
  if (!compiles_in_parallel()) return;
  std::vector<std::future<void>> jobs;
  for (const Program& program : programs) jobs.push_back(std::async([&] { kernel(program); }));
}

uint64_t Device::test_once(const std::string& name, const std::function<uint64_t()>& test) {
  enter_driver();
  std::unique_lock lock(kernel_mutex_);
  if (const auto found = passed_.find(name); found != passed_.end()) return found->second;
  lock.unlock();
  const uint64_t result = test();
  lock.lock();
  return passed_[name] = result;
}

// A file starts with a line that has the digest of the rest, since a driver may crash on a damaged program.
std::string Device::recall(const std::string& key) const {
  std::ifstream file(cache_folder_ / digest(text(info_.name, info_.driver, key)), std::ios::binary);
  std::string check;
  std::ostringstream rest;
  if (!std::getline(file, check) || !(rest << file.rdbuf())) return {};
  return digest(rest.str()) == check ? rest.str() : std::string();
}

void Device::remember(const std::string& key, const std::string& bytes) const {
  std::error_code error;
  std::filesystem::create_directories(cache_folder_, error);
  const std::string name = digest(text(info_.name, info_.driver, key));
  const std::filesystem::path partial = cache_folder_ / text(name, ".", process_id());
  std::ofstream(partial, std::ios::binary) << digest(bytes) << '\n' << bytes;
  std::filesystem::rename(partial, cache_folder_ / name, error);
  if (error) std::filesystem::remove(partial, error);
}

bool drivers_inherited() { return driver_process != 0 && driver_process != process_id(); }

void enter_driver() {
  if (driver_process == 0) driver_process = process_id();
  if (drivers_inherited()) {
    fail<DeviceError>(
        "the GPU's driver was started before this process was forked, and cannot be used in it. ",
        "Use the 'spawn' start method, or device='cpu'");
  }
}

Library driver_library(const char* variable, const char* on_linux, const char* on_macos,
                       const char* on_windows) {
  if (const char* chosen = std::getenv(variable)) return Library(chosen);
  return Library(kOnMacOs ? on_macos : kOnWindows ? on_windows : on_linux);
}

std::string first_error(std::string log) {
  log.resize(std::min(log.find('\0'), log.size()));
  if (const size_t start = log.find("error:"); start != std::string::npos)
    log = log.substr(start, log.find('\n', start) - start);
  std::ranges::replace(log, '\n', ' ');
  return log.substr(0, kMostLogBytes);
}

}  // namespace llamacore
