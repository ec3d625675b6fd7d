// The GPU back end's gated delta nets. A state is a slot in a pool, and has the same layout as on the CPU.
#include <algorithm>

#include "base/error.h"
#include "gpu/gpu_backend.h"
#include "gpu/page_pool.h"

namespace llamacore {
namespace {

static_assert(DeltaRule::kStrip == STRIP);

constexpr int kRuleThreads = 8 * STRIP;  // PARTS for each column of a strip
constexpr int kLargestWholeHead = 128;   // whose state fits in one group's registers
constexpr int kChunkFloats = 2048;       // of keys, so that a chunk fits in 32 KB of shared memory
constexpr int kMostChunkTokens = 16;

}  // namespace

GpuBackend::DeltaKernels GpuBackend::compile_delta(const DeltaRule& net, bool whole_heads) {
  const std::string shape = text("#define SIZE ", net.head_size, "\n#define TAPS ", net.taps, "\n");
  const auto rule = [&](bool whole, int chunk) {
    return &device_.kernel({"delta_rule", kRuleThreads,
                            text(shape, "#define WHOLE_HEAD ", whole, "\n#define CHUNK ", chunk, "\n")});
  };
  return {whole_heads && net.head_size <= kLargestWholeHead ? rule(true, 1) : nullptr,
          rule(false, std::min(kMostChunkTokens, kChunkFloats / round_up<int>(net.head_size, STRIP))),
          &device_.kernel({"delta_gate", 128, shape}),
          {}};
}

void GpuBackend::delta_rule(Rows out, const DeltaRule& net, std::span<const Slot> slots, DeltaInputs in) {
  std::vector<int32_t> spans;
  for (int row = 0; row < out.count; row += slots[row].end - slots[row].position) {
    const Snapshots& states = slots[row].sequence->states();
    spans.insert(spans.end(),
                 {row, slots[row].end - slots[row].position,
                  states.current() != nullptr ? states.current()->slot() : -1, states.next()->slot()});
  }
  if (spans_ == nullptr) spans_ = list(spans);
  const size_t sequences = spans.size() / SPAN_INTS;

  std::unique_lock lock(mutex_);
  const DeltaKernels& kernels = deltas_.at({net.head_size, net.taps});
  lock.unlock();
  const bool whole_heads = kernels.whole_heads != nullptr && sequences == slots.size();
  const DeltaArgs args{at(out),
                       at(in.qkv),
                       at(in.gate),
                       at(in.beta),
                       at(in.alpha),
                       net.key_heads,
                       net.value_heads,
                       static_cast<unsigned>(slot_bytes(net.state_bytes()) / sizeof(float)),
                       net.norm.bias.empty() ? 0 : 1,
                       net.epsilon,
                       net.norm.epsilon};
  DeviceMemory *filter = vector(net.filter), *decay = vector(net.decay), *alpha_bias = vector(net.alpha_bias);
  DeviceMemory *weight = vector(net.norm.weight), *bias = vector(net.norm.bias);
  const size_t heads = net.value_heads;
  const CacheLayout& layout = slots[0].sequence->layout();
  static_cast<DevicePages&>(*layout.state.pool)
      .with_layer(layout.offsets[net.owner], [&](DeviceMemory& states) {
        launch(whole_heads ? *kernels.whole_heads : *kernels.strips,
               whole_heads ? heads : heads * net.strips(), sequences,
               {out.memory, &states, spans_, in.qkv.memory, in.gate.memory, in.beta.memory, in.alpha.memory,
                filter, decay, alpha_bias, weight, bias},
               args);
      });
  if (!whole_heads)
    launch(*kernels.gate, heads * out.count, 1, {out.memory, in.gate.memory, weight, bias}, args);
}

}  // namespace llamacore
