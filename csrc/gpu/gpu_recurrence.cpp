// The GPU back end's recurrent layers. A state is a slot in a pool, and has the same layout as on the CPU.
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

unsigned slot_floats(size_t state_bytes) {
  return static_cast<unsigned>(slot_bytes(state_bytes) / sizeof(float));
}

int chunk_tokens(int most, int size) { return std::min(most, kChunkFloats / round_up<int>(size, STRIP)); }

// Calls work(memory) with the buffer of the layer's states.
template <class Work>
void with_states(const Convolution& layer, const Slot& slot, const Work& work) {
  const CacheLayout& layout = slot.sequence->layout();
  static_cast<DevicePages&>(*layout.state.pool).with_layer(layout.offsets[layer.owner], work);
}

}  // namespace

// `any_token` is for the kernels that can keep a state after any token.
const GpuBackend::Spans& GpuBackend::spans(std::span<const Slot> slots, bool any_token) {
  Spans& made = spans_[any_token ? 1 : 0];
  if (made.memory != nullptr) return made;
  const auto slot_of = [](const Page* state) { return state != nullptr ? state->slot() : -1; };
  const auto rows = static_cast<int>(slots.size());
  made.count = std::ranges::count_if(slots, [](const Slot& slot) { return slot.position + 1 == slot.end; });
  const int afters = static_cast<int>(made.count * SPAN_INTS);
  made.owners = afters + rows;
  std::vector<int32_t> ints(any_token ? made.owners + rows : afters);
  for (int row = 0, span = 0; row < rows; ++span) {
    const int tokens = slots[row].end - slots[row].position;
    const Snapshots& states = slots[row].sequence->states();
    std::ranges::copy(
        std::array{row, tokens, slot_of(states.current()), any_token ? afters + row : slot_of(states.next())},
        ints.begin() + ptrdiff_t{span} * SPAN_INTS);
    for (int i = row; any_token && i < row + tokens; ++i)
      ints[afters + i] = slot_of(slots[i].state_after()), ints[made.owners + i] = span;
    row += tokens;
  }
  made.memory = list(ints);
  return made;
}

void GpuBackend::convolve(Rows out, const Convolution& convolution, std::span<const Slot> slots, Rows in) {
  convolve(out, convolution, slots, in, sizeof(float) * convolution.tail_floats());
}

void GpuBackend::convolve(Rows out, const Convolution& convolution, std::span<const Slot> slots, Rows in,
                          size_t state_bytes) {
  const Spans& all = spans(slots, true);
  const ConvolveArgs args{at(out),
                          at(in),
                          slot_floats(state_bytes),
                          all.owners,
                          in.width,
                          convolution.taps,
                          static_cast<int>(convolution.tail_floats()),
                          convolution.bias.empty() ? 0 : 1,
                          convolution.silu ? 1 : 0};
  DeviceMemory *filter = vector(convolution.filter), *bias = vector(convolution.bias);
  Kernel& kernel = device_.kernel({"convolve", kRuleThreads});
  with_states(convolution, slots[0], [&](DeviceMemory& states) {
    launch(kernel, in.count, ceil_div(in.width, kRuleThreads),
           {out.memory, &states, all.memory, in.memory, filter, bias}, args);
  });
}

void GpuBackend::scan(Rows out, const StateSpace& net, std::span<const Slot> slots, ScanInputs in) {
  const Rows mixed = temporary(kFloats, out.count, net.channels());
  convolve(mixed, net, slots, in.mixed, net.state_bytes());
  const Spans& all = spans(slots, true);
  const ScanArgs args{at(out),   at(in.gate),   at(in.step), slot_floats(net.state_bytes()),
                      net.heads, net.head_size, net.groups,  static_cast<int>(net.tail_floats())};
  DeviceMemory *decay = vector(net.decay), *step_bias = vector(net.step_bias), *skip = vector(net.skip);
  const int chunk = chunk_tokens(kRuleThreads / STRIP, net.state_size);
  Kernel& kernel = device_.kernel(
      {"scan", kRuleThreads, text("#define SIZE ", net.state_size, "\n#define CHUNK ", chunk, "\n")});
  with_states(net, slots[0], [&](DeviceMemory& states) {
    launch(kernel, static_cast<size_t>(net.heads) * net.strips(), all.count,
           {out.memory, &states, all.memory, mixed.memory, in.gate.memory, in.step.memory, decay, step_bias,
            skip},
           args);
  });
  normalize(out, net.norm, out, false, net.groups);
}

GpuBackend::DeltaKernels GpuBackend::compile_delta(const DeltaRule& net, bool whole_heads) {
  const std::string shape = delta_options(net);
  const auto rule = [&](bool whole) {
    const int chunk = whole ? 1 : chunk_tokens(kMostChunkTokens, net.head_size);
    return &device_.kernel({"delta_rule", kRuleThreads,
                            text(shape, "#define WHOLE_HEAD ", whole, "\n#define CHUNK ", chunk, "\n")});
  };
  DeltaKernels out;
  out.whole_heads = whole_heads && net.head_size <= kLargestWholeHead ? rule(true) : nullptr;
  out.strips = rule(false);
  out.gate = &device_.kernel({"delta_gate", 128, shape});
  return out;
}

void GpuBackend::delta_rule(Rows out, const DeltaRule& net, std::span<const Slot> slots, DeltaInputs in) {
  std::unique_lock lock(mutex_);
  const DeltaKernels& kernels = deltas_.at(delta_options(net));
  lock.unlock();
  const bool whole_heads = kernels.whole_heads != nullptr && std::ranges::all_of(slots, [](const Slot& slot) {
                             return slot.position + 1 == slot.end;
                           });
  Kernel* kernel = whole_heads ? kernels.whole_heads : kernels.strips;
  const Spans& all = spans(slots, !whole_heads);
  const DeltaArgs args{at(out),
                       at(in.qkv),
                       at(in.gate),
                       at(in.beta),
                       at(in.alpha),
                       net.key_heads,
                       net.value_heads,
                       slot_floats(net.state_bytes()),
                       net.norm.bias.empty() ? 0 : 1,
                       net.epsilon,
                       net.norm.epsilon};
  DeviceMemory *filter = vector(net.filter), *decay = vector(net.decay), *alpha_bias = vector(net.alpha_bias);
  DeviceMemory *weight = vector(net.norm.weight), *bias = vector(net.norm.bias);
  const size_t heads = net.value_heads;
  with_states(net, slots[0], [&](DeviceMemory& states) {
    launch(*kernel, whole_heads ? heads : heads * net.strips(), all.count,
           {out.memory, &states, all.memory, in.qkv.memory, in.gate.memory, in.beta.memory, in.alpha.memory,
            filter, decay, alpha_bias, weight, bias},
           args);
  });
  if (!whole_heads)
    launch(*kernels.gate, heads * out.count, 1, {out.memory, in.gate.memory, weight, bias}, args);
}

}  // namespace llamacore
