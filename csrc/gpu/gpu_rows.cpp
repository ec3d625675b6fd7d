// The GPU back end's scratch buffers, norms and elementwise operations.
#include <cstring>
#include <utility>

#include "base/bits.h"
#include "base/error.h"
#include "gpu/gpu_backend.h"

namespace llamacore {
namespace {

constexpr int kThreads = 256;
constexpr size_t kStageBytes = size_t{4} << 20, kPieceBytes = size_t{512} << 10;

static_assert(+Activation::kScale == ACTIVATION_SCALE && +Activation::kClamp == ACTIVATION_CLAMP &&
              +Activation::kCap == ACTIVATION_CAP && +Activation::kSigmoid == ACTIVATION_SIGMOID &&
              +Activation::kSilu == ACTIVATION_SILU && +Activation::kGelu == ACTIVATION_GELU &&
              +Activation::kExactGelu == ACTIVATION_EXACT_GELU &&
              +Activation::kClampedSilu == ACTIVATION_CLAMPED_SILU &&
              +Activation::kReluSquared == ACTIVATION_RELU_SQUARED);

}  // namespace

GpuBackend::GpuBackend(Device& device, const GpuOptions& options, std::shared_ptr<Backend> reference)
    : device_(device),
      info_(device.info()),
      options_(options),
      reference_(std::move(reference)),
      pool_(options.threads) {
  if (!options.tuned) info_.allow_nvidia(0), info_.warpgroups = info_.simd_matrices = false;
  const size_t spare = std::min(
      {info_.memory, options.budget, info_.shares_memory ? options.host_spare : device.free_memory()});
  info_.memory = std::min(info_.memory, device.used_bytes() + spare);
}

Rows GpuBackend::rows_in(DeviceBuffer& buffer, int count, int width) {
  const size_t bytes = sizeof(float) * count * width;
  if (bytes > std::min<size_t>(info_.largest_buffer, UINT32_MAX)) {
    fail<OutOfMemoryError>("a step needs a buffer of ", bytes, " bytes, which is too large for the device. ",
                           "Lower batch_size");
  }
  return {nullptr, count, width, buffer.get(device_, bytes)};
}

Rows GpuBackend::rows(Scratch which, int count, int width) {
  return rows_in(buffers_[static_cast<size_t>(which)], count, width);
}

void GpuBackend::upload(Rows out, const float* in) {
  device_.write(*out.memory, sizeof(float) * out.offset, in, sizeof(float) * out.size());
}

// A driver copies to ordinary memory on one thread, which is slow for the logits of a whole batch. So they
// pass through two stages of pinned memory, of which one fills while the other is copied out.
void GpuBackend::download(float* out, Rows in) {
  const size_t offset = sizeof(float) * in.offset, bytes = sizeof(float) * in.size();
  if (bytes > kStageBytes / 2 && !staging_) staging_ = device_.allocate_pinned(2 * kStageBytes);
  if (bytes <= kStageBytes / 2 || !staging_) return device_.read(out, *in.memory, offset, bytes);
  const auto staged = [&](size_t at) { return staging_.get() + at % (2 * kStageBytes); };
  const auto fill = [&](size_t at) {
    if (at < bytes) device_.read(staged(at), *in.memory, offset + at, std::min(kStageBytes, bytes - at));
  };
  fill(0);
  for (size_t first = 0; first < bytes; first += kStageBytes) {
    const size_t pieces = ceil_div(std::min(kStageBytes, bytes - first), kPieceBytes);
    pool_.run(static_cast<int>(pieces) + 1, [&](int task, int /*thread*/) {
      if (task == 0) return fill(first + kStageBytes);
      const size_t at = first + (task - 1) * kPieceBytes;
      std::memcpy(reinterpret_cast<uint8_t*>(out) + at, staged(at), std::min(kPieceBytes, bytes - at));
    });
  }
}

void GpuBackend::begin() {
  lists_used_ = 0;
  metadata_.clear();
  counting_lists_.clear();
  spans_ = {};
  last_matvec_ = nullptr;
}

DeviceMemory* GpuBackend::list(std::span<const int32_t> numbers) {
  if (lists_used_ == lists_.size()) lists_.emplace_back();
  DeviceMemory* memory = lists_[lists_used_++].get(device_, std::bit_ceil(numbers.size_bytes()));
  device_.write(*memory, 0, numbers.data(), numbers.size_bytes());
  return memory;
}

DeviceMemory* GpuBackend::counting_list(int count, int step, int period) {
  DeviceMemory*& made = counting_lists_[{count, step, period}];
  if (made == nullptr) {
    std::vector<int32_t> numbers(count);
    for (int i = 0; i < count; ++i) numbers[i] = i / step % period;
    made = list(numbers);
  }
  return made;
}

DeviceMemory* GpuBackend::vector(const std::vector<float>& numbers) {
  if (numbers.empty()) return nullptr;
  std::shared_ptr<DeviceMemory>& kept = vectors_[numbers.data()];
  if (!kept) {
    std::shared_ptr<DeviceMemory> memory = device_.allocate(sizeof(float) * numbers.size());
    device_.write(*memory, 0, numbers.data(), memory->bytes);
    device_.wait();
    kept = std::move(memory);
  }
  return kept.get();
}

// An input of width 1 is broadcast along each row. One with a count of 0 is a single row, broadcast to all.
void GpuBackend::elementwise(Rows out, Rows in, int op, Activation activation, DeviceMemory* list) {
  const bool in_place = in.memory == out.memory;
  const ElementwiseArgs args{at(out),
                             at(in),
                             out.count,
                             out.width,
                             in.count != 0 ? in.width : 0,
                             in.width != 1 ? 1 : 0,
                             list != nullptr ? 1 : 0,
                             op,
                             activation.kind,
                             activation.c,
                             in_place ? 1 : 0};
  launch(device_.kernel({"elementwise", kThreads}), ceil_div<size_t>(out.size(), kThreads), 1,
         {out.memory, in_place ? nullptr : in.memory, list}, args);
}

void GpuBackend::keep_rows(Rows& rows, std::span<const int32_t> kept) {
  const Rows all = std::exchange(rows, rows.part(0, static_cast<int>(kept.size())));
  if (kept.empty() || kept.back() == rows.count - 1) return;
  const Rows picked = temporary(kFloats, rows.count, rows.width);
  elementwise(picked, all, OP_SET, {Activation::kScale, 1}, list(kept));
  copy(rows, picked, 0);
}

void GpuBackend::copy(Rows out, Rows in, int first) {
  in.offset += first;
  elementwise(out, in, OP_SET);
}

void GpuBackend::repeat(Rows out, Rows in) {
  elementwise(out, in, OP_SET, {Activation::kScale, 1},
              counting_list(out.count, out.count / in.count, in.count));
}

void GpuBackend::add(Rows out, Rows in) { elementwise(out, in, OP_ADD); }
void GpuBackend::apply(Rows rows, Activation activation) { elementwise(rows, rows, OP_SET, activation); }
void GpuBackend::modulate(Rows rows, Activation activation, Rows by) {
  elementwise(rows, by, OP_MULTIPLY, activation);
}

void GpuBackend::normalize(Rows out, const Norm& norm, Rows in, bool add, int runs) {
  const int size = static_cast<int>(norm.weight.size()) / runs;
  const bool in_place = in.memory == out.memory;
  const NormArgs args{
      at(out),      at(in),           size,       norm.centered ? 1 : 0, norm.bias.empty() ? 0 : 1,
      norm.epsilon, in_place ? 1 : 0, add ? 1 : 0};
  const int threads = info_.ptx == 0     ? kThreads
                      : size <= kThreads ? LANES
                                         : 4 * kThreads;  // one warp for a head
  const std::string option = runs > 1 ? text("#define RUNS ", runs, "\n") : "";
  launch(device_.kernel({"norm", threads, option, info_.ptx != 0}), in.size() / size, 1,
         {out.memory, in_place ? nullptr : in.memory, vector(norm.weight), vector(norm.bias)}, args);
}

}  // namespace llamacore
