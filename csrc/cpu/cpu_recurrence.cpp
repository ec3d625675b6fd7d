// The CPU back end's gated delta nets.
#include <algorithm>
#include <cmath>

#include "cpu/cpu_backend.h"

namespace llamacore {
namespace {

static_assert(DeltaRule::kStrip == kStrip);

float* state_of(const DeltaRule& net, const Sequence& sequence, const Page* state) {
  if (state == nullptr) return nullptr;
  return reinterpret_cast<float*>(state->data() + sequence.layout().offsets[net.owner]);
}

// The convolution's input `back` positions before a token, or null before the start of the text.
const float* earlier_input(const DeltaRule& net, const Slot& slot, const float* row, int back) {
  const Sequence& sequence = *slot.sequence;
  const ptrdiff_t channels = net.channels(), in_pass = slot.position - back - sequence.length();
  if (in_pass >= 0) return row - back * channels;
  if (slot.position < back) return nullptr;
  return state_of(net, sequence, sequence.states().current()) + (net.taps - 1 + in_pass) * channels;
}

void save_tail(const DeltaRule& net, const Slot& last, const float* row) {
  float* to = state_of(net, *last.sequence, last.sequence->states().next());
  for (int back = net.taps - 2; back >= 0; --back, to += net.channels()) {
    const float* from = earlier_input(net, last, row, back);
    from != nullptr ? std::copy_n(from, net.channels(), to) : std::fill_n(to, net.channels(), 0.0F);
  }
}

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

void CpuBackend::delta_rule(Rows out, const DeltaRule& net, std::span<const Slot> slots, DeltaInputs in) {
  const Rows qkv = in.qkv, beta = in.beta, alpha = in.alpha;
  const int size = net.head_size, keys = net.key_heads * size, strips = net.strips();
  const Rows mixed{intermediate_.get<float>(static_cast<size_t>(qkv.count) * qkv.width), qkv.count,
                   qkv.width};
  // Keys get the length 1, and queries 1 / sqrt(size).
  const auto width = static_cast<float>(size);
  const std::vector<float> key_weight(size, 1 / std::sqrt(width)), query_weight(size, 1 / width);

  pool_.run(qkv.count, [&](int token, int /*thread*/) {
    float* row = mixed[token];
    std::fill_n(row, qkv.width, 0.0F);
    for (int tap = 0; tap < net.taps; ++tap) {
      if (const float* input = earlier_input(net, slots[token], qkv[token], net.taps - 1 - tap))
        kernels_.add_product(row, input, &net.filter[static_cast<size_t>(tap) * qkv.width], qkv.width);
    }
    kernels_.activate(row, row, nullptr, {Activation::kSilu, 0}, qkv.width);
    for (int i = 0; i < 2 * keys; i += size)
      kernels_.rms_norm(row + i, row + i, (i < keys ? query_weight : key_weight).data(), net.epsilon / width,
                        size);
    kernels_.activate(beta[token], beta[token], nullptr, {Activation::kSigmoid, 0}, beta.width);
    for (int head = 0; head < net.value_heads; ++head)
      alpha[token][head] = std::exp(net.decay[head] * softplus(alpha[token][head] + net.alpha_bias[head]));
    if (slots[token].position + 1 == slots[token].end) save_tail(net, slots[token], qkv[token]);
  });

  std::vector<int> firsts;
  for (int token = 0; token < qkv.count; token += slots[token].end - slots[token].position)
    firsts.push_back(token);
  const int all_strips = net.value_heads * strips;
  pool_.run(static_cast<int>(firsts.size()) * all_strips, [&](int item, int /*thread*/) {
    const int token = firsts[item / all_strips], strip = item % all_strips;
    const int head = strip / strips, first = strip % strips * kStrip;
    const int key = head % net.key_heads * size, column = head * size + first;
    const Sequence& sequence = *slots[token].sequence;
    const size_t place = net.tail_floats() + strip * net.strip_floats();
    const float* before = state_of(net, sequence, sequence.states().current());
    kernels_.delta_rule({.tokens = slots[token].end - slots[token].position,
                         .size = size,
                         .columns = std::min(kStrip, size - first),
                         .q = mixed[token] + key,
                         .k = mixed[token] + keys + key,
                         .v = mixed[token] + 2 * keys + column,
                         .stride = qkv.width,
                         .decay = alpha[token] + head,
                         .beta = beta[token] + head,
                         .heads = net.value_heads,
                         .before = before != nullptr ? before + place : nullptr,
                         .after = state_of(net, sequence, sequence.states().next()) + place,
                         .out = out[token] + column});
  });
  norm(out, net.norm, out);
  modulate(out, {Activation::kSilu, 0}, in.gate);
}

}  // namespace llamacore
