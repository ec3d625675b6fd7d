// The GPU back end's scratch buffers, norms and elementwise operations.
#include <cstring>
#include <utility>

#include "base/bits.h"
#include "base/error.h"
#include "gpu/gpu_backend.h"
#include "sample/shortlist.h"

namespace llamacore {
namespace {

constexpr int kThreads = 256;
constexpr size_t kRingBytes = size_t{32} << 20, kStageBytes = size_t{4} << 20,
                 kPieceBytes = size_t{256} << 10;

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

void GpuBackend::download(float* out, Rows in) {
  transfer(reinterpret_cast<uint8_t*>(out), *in.memory, sizeof(float) * in.offset, sizeof(float) * in.size(),
           false);
}

// A driver copies ordinary memory on one thread, which is slow for the logits of a whole batch or for a
// layer's experts. So they pass through a ring of pinned memory, of which the device has one stage while the
// threads copy the one before or after. The ring is long because a device is slow to write what the processor
// has just read.
void GpuBackend::transfer(uint8_t* host, DeviceMemory& memory, size_t offset, size_t bytes, bool to_device) {
  const auto move = [&](uint8_t* place, size_t at, size_t count) {
    if (!to_device) return device_.read(place, memory, offset + at, count);
    device_.write(memory, offset + at, place, count);
    device_.wait();
  };
  const bool large = bytes > kStageBytes / 2;
  if (large && !staging_) staging_ = device_.allocate_pinned(kRingBytes);
  if (!large || !staging_) return move(host, 0, bytes);
  const auto staged = [&](size_t at) { return staging_.get() + at % kRingBytes; };
  const auto length = [&](size_t at, size_t most) { return at < bytes ? std::min(most, bytes - at) : 0; };
  device_.wait();  // so that a failure of earlier work reaches this thread
  for (size_t ahead = 0; ahead < bytes + kStageBytes; ahead += kStageBytes) {
    const size_t behind = ahead == 0 ? bytes : ahead - kStageBytes;
    const size_t moved = to_device ? behind : ahead, copied = to_device ? ahead : behind;
    pool_.run(1 + static_cast<int>(ceil_div(length(copied, kStageBytes), kPieceBytes)),
              [&](int task, int /*thread*/) {
                if (task == 0) return move(staged(moved), moved, length(moved, kStageBytes));
                const size_t at = copied + (task - 1) * kPieceBytes;
                std::memcpy(to_device ? staged(at) : host + at, to_device ? host + at : staged(at),
                            length(at, kPieceBytes));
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

Rows GpuBackend::shortlist(Rows logits, int runs) {
  static_assert(Shortlist::kRun == LOGIT_RUN);
  const int all = ceil_div<int>(logits.width, LOGIT_RUN);
  const Rows out = temporary(kFloats, logits.count, runs * Shortlist::kListedRun),
             tops = temporary(kScales, logits.count, all);
  Kernel& kernel = device_.kernel({"shortlist", LANES, {}, info_.ptx != 0});
  for (const int listed : {0, runs})
    launch(kernel, all, logits.count, {out.memory, tops.memory, logits.memory},
           ShortlistArgs{at(logits), logits.width, listed});
  return out;
}

}  // namespace llamacore
