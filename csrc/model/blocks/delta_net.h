// A gated delta net: linear attention, with a recurrent state of fixed size in place of a KV cache.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct DeltaNetBlock final : Block {
  Linear qkv, gate, beta, alpha, out;
  DeltaRule rule;

  std::vector<Stack> matrices() const override {
    return list({qkv.weight, gate.weight, beta.weight, alpha.weight, out.weight});
  }
  size_t state_bytes() const override { return rule.state_bytes(); }
  std::optional<Obstacle> obstacle(Accelerator& gpu, CacheTypes /*types*/) const override {
    return gpu.obstacle(rule);
  }

  void forward(Pass& p) const override {
    using enum Scratch;
    const Rows u = p.rows(kQ, qkv.rows()), z = p.rows(kGate, gate.rows());
    const Rows b = p.rows(kK, beta.rows()), a = p.rows(kV, alpha.rows());
    Rows y = p.rows(kA, z.width);
    p.linear({{u, qkv}, {z, gate}, {b, beta}, {a, alpha}}, p.input());
    p.op->delta_rule(y, rule, p.slots, {u, z, b, a});
    if (p.drop_finished_tokens(y)) p.add_to_stream(out, y);
  }
};

}  // namespace llamacore
