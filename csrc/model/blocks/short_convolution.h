// A short causal convolution between two gates, in place of attention.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct ShortConvolutionBlock final : Block {
  Linear in_gate, out_gate, in, out;
  Convolution convolution;

  std::vector<Stack> matrices() const override {
    return list({in_gate.weight, out_gate.weight, in.weight, out.weight});
  }
  size_t state_bytes() const override { return sizeof(float) * convolution.tail_floats(); }
  std::optional<Obstacle> obstacle(Accelerator& gpu, CacheTypes /*types*/) const override {
    return gpu.obstacle(convolution);
  }

  void forward(Pass& p) const override {
    using enum Scratch;
    constexpr Activation kIdentity{Activation::kScale, 1};
    const int width = p.x.width;
    const Rows x = p.rows(kQ, width), before = p.rows(kK, width), after = p.rows(kGate, width);
    Rows y = p.rows(kA, width);
    p.linear({{before, in_gate}, {after, out_gate}, {x, in}}, p.input());
    p.op->modulate(x, kIdentity, before);
    p.op->convolve(y, convolution, p.slots, x);
    p.op->modulate(y, kIdentity, after);
    if (p.drop_finished_tokens(y)) p.add_to_stream(out, y);
  }
};

}  // namespace llamacore
