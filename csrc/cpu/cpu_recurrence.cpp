// The CPU back end's recurrent layers: convolutions, Mamba-2 and gated delta nets.
#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/cpu_backend.h"

namespace llamacore {
namespace {

static_assert(Convolution::kStrip == kStrip && Convolution::kMostTaps == kMostTaps);

// A place in the layer's share of a state, or null if there is no state.
float* state_at(const Convolution& net, const Slot& slot, const Page* state, size_t place) {
  if (state == nullptr) return nullptr;
  return reinterpret_cast<float*>(state->data() + slot.sequence->layout().offsets[net.owner]) + place;
}

// The convolution's input `back` positions before a token, or null before the start of the text.
const float* earlier_input(const Convolution& net, const Slot& slot, Rows in, int token, int back) {
  const int in_pass = slot.position - back - slot.sequence->length();
  if (in_pass >= 0) return in[token - back];
  if (slot.position < back) return nullptr;
  return state_at(net, slot, slot.sequence->states().current(),
                  static_cast<size_t>(net.taps - 1 + in_pass) * in.width);
}

// Some tokens of one sequence, which take one strip of a head from one state to another.
struct Stretch {
  int token, tokens;
  int head, column;  // the strip's first, within the head
  const float* before;
  float* after;
};

// Calls visit(stretch) for each strip of each sequence, once for each state that is wanted of it.
template <class Net, class Visitor>
void for_stretches(ThreadPool& pool, const Net& net, int heads, std::span<const Slot> slots,
                   const Visitor& visit) {
  std::vector<int> firsts;
  for (int token = 0; token < std::ssize(slots); token += slots[token].end - slots[token].position)
    firsts.push_back(token);
  const int strips = heads * net.strips();
  pool.run(static_cast<int>(firsts.size()) * strips, [&](int item, int /*thread*/) {
    const int strip = item % strips;
    const Slot& slot = slots[firsts[item / strips]];
    const size_t place = net.tail_floats() + strip * net.strip_floats();
    Stretch s{firsts[item / strips],
              0,
              strip / net.strips(),
              strip % net.strips() * kStrip,
              state_at(net, slot, slot.sequence->states().current(), place),
              nullptr};
    for (const Slot& last : slots.subspan(s.token, slot.end - slot.position)) {
      ++s.tokens, s.after = state_at(net, last, last.state_after(), place);
      if (s.after == nullptr) continue;
      visit(s);
      s.token += std::exchange(s.tokens, 0), s.before = s.after;
    }
  });
}

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

void CpuBackend::convolve_row(float* out, const Convolution& convolution, const Slot& slot, Rows in,
                              int token) const {
  const float* bias = convolution.bias.empty() ? nullptr : convolution.bias.data();
  Taps taps{convolution.taps, in.width, convolution.filter.data(), {}, bias};
  for (int tap = 0; tap < taps.count; ++tap)
    taps.inputs[tap] = earlier_input(convolution, slot, in, token, taps.count - 1 - tap);
  kernels_.convolve(out, taps);
  if (convolution.silu) kernels_.activate(out, out, nullptr, {Activation::kSilu, 0}, in.width);

  float* tail = state_at(convolution, slot, slot.state_after(), 0);
  for (int tap = 1; tap < taps.count && tail != nullptr; ++tap, tail += in.width) {
    const float* from = taps.inputs[tap];
    from != nullptr ? std::copy_n(from, in.width, tail) : std::fill_n(tail, in.width, 0.0F);
  }
}

void CpuBackend::convolve(Rows out, const Convolution& convolution, std::span<const Slot> slots, Rows in) {
  pool_.run(in.count, [&](int token, int /*thread*/) {
    convolve_row(out[token], convolution, slots[token], in, token);
  });
}

void CpuBackend::scan(Rows out, const StateSpace& net, std::span<const Slot> slots, ScanInputs in) {
  const Rows mixed{intermediate_.get<float>(in.mixed.size() + in.step.size()), out.count, in.mixed.width};
  const Rows step = in.step, decay{mixed[out.count], out.count, net.heads};
  pool_.run(out.count, [&](int token, int /*thread*/) {
    convolve_row(mixed[token], net, slots[token], in.mixed, token);
    for (int head = 0; head < net.heads; ++head) {
      step[token][head] = softplus(step[token][head] + net.step_bias[head]);
      decay[token][head] = std::exp(net.decay[head] * step[token][head]);
    }
  });

  for_stretches(pool_, net, net.heads, slots, [&](const Stretch& s) {
    const int column = s.head * net.head_size + s.column;
    const int b = net.inner() + s.head / (net.heads / net.groups) * net.state_size;
    const int c = b + net.groups * net.state_size;
    kernels_.scan({.tokens = s.tokens,
                   .size = net.state_size,
                   .columns = std::min(kStrip, net.head_size - s.column),
                   .x = mixed[s.token] + column,
                   .b = mixed[s.token] + b,
                   .c = mixed[s.token] + c,
                   .stride = mixed.width,
                   .decay = decay[s.token] + s.head,
                   .step = step[s.token] + s.head,
                   .heads = net.heads,
                   .skip = net.skip[s.head],
                   .before = s.before,
                   .after = s.after,
                   .out = out[s.token] + column,
                   .out_stride = out.width});
  });

  const int size = out.width / net.groups;
  pool_.run(out.count, [&](int token, int /*thread*/) {
    float* y = out[token];
    kernels_.activate(y, in.gate[token], y, {Activation::kSilu, 0}, out.width);
    for (int i = 0; i < out.width; i += size)
      kernels_.rms_norm(y + i, y + i, &net.norm.weight[i], net.norm.epsilon, size);
  });
}

void CpuBackend::delta_rule(Rows out, const DeltaRule& net, std::span<const Slot> slots, DeltaInputs in) {
  const Rows beta = in.beta, alpha = in.alpha;
  const int size = net.head_size, keys = net.key_heads * size;
  const Rows mixed{intermediate_.get<float>(in.qkv.size()), out.count, in.qkv.width};
  // Keys get the length 1, and queries 1 / sqrt(size).
  const auto width = static_cast<float>(size);
  const std::vector<float> key_weight(size, 1 / std::sqrt(width)), query_weight(size, 1 / width);

  pool_.run(out.count, [&](int token, int /*thread*/) {
    float* row = mixed[token];
    convolve_row(row, net, slots[token], in.qkv, token);
    for (int i = 0; i < 2 * keys; i += size)
      kernels_.rms_norm(row + i, row + i, (i < keys ? query_weight : key_weight).data(), net.epsilon / width,
                        size);
    kernels_.activate(beta[token], beta[token], nullptr, {Activation::kSigmoid, 0}, beta.width);
    for (int head = 0; head < net.value_heads; ++head)
      alpha[token][head] = std::exp(net.decay[head] * softplus(alpha[token][head] + net.alpha_bias[head]));
  });

  for_stretches(pool_, net, net.value_heads, slots, [&](const Stretch& s) {
    const int key_head = net.grouped ? s.head / (net.value_heads / net.key_heads) : s.head % net.key_heads;
    const int key = key_head * size, column = s.head * size + s.column;
    kernels_.delta_rule({.tokens = s.tokens,
                         .size = size,
                         .columns = std::min(kStrip, size - s.column),
                         .q = mixed[s.token] + key,
                         .k = mixed[s.token] + keys + key,
                         .v = mixed[s.token] + 2 * keys + column,
                         .stride = mixed.width,
                         .decay = alpha[s.token] + s.head,
                         .beta = beta[s.token] + s.head,
                         .heads = net.value_heads,
                         .before = s.before,
                         .after = s.after,
                         .out = out[s.token] + column});
  });
  norm(out, net.norm, out);
  modulate(out, {net.gate, 0}, in.gate);
}

}  // namespace llamacore
