// Mamba-2: a selective state space, with a recurrent state of fixed size in place of a KV cache.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct MambaBlock final : Block {
  Linear gate, mixed, step, out;
  StateSpace net;

  std::vector<Stack> matrices() const override {
    return list({gate.weight, mixed.weight, step.weight, out.weight});
  }
  size_t state_bytes() const override { return net.state_bytes(); }
  std::optional<Obstacle> obstacle(Accelerator& gpu, CacheTypes /*types*/) const override {
    return gpu.obstacle(net);
  }

  void forward(Pass& p) const override {
    using enum Scratch;
    const ScanInputs in{p.rows(kQ, mixed.rows()), p.rows(kGate, gate.rows()), p.rows(kK, step.rows())};
    Rows y = p.rows(kA, net.inner());
    p.linear({{in.gate, gate}, {in.mixed, mixed}, {in.step, step}}, p.input());
    p.op->scan(y, net, p.slots, in);
    if (p.drop_finished_tokens(y)) p.add_to_stream(out, y);
  }
};

}  // namespace llamacore
