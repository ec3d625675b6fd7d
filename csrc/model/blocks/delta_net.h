// A gated delta net: linear attention, with a recurrent state of fixed size in place of a KV cache.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct DeltaNetBlock final : Block {
  // Without `alpha`, `beta` gives for each key head the betas of its value heads, and then their alphas.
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
    const Rows b = p.rows(kK, rule.value_heads), a = p.rows(kV, rule.value_heads);
    const Rows both = alpha ? b : p.rows(kUp, beta.rows());
    Rows y = p.rows(kA, z.width);
    p.linear({{u, qkv}, {z, gate}, {both, beta}, {a, alpha}}, p.input());
    if (!alpha) {
      const int group = rule.value_heads / rule.key_heads;
      p.op->copy(b.reshaped(group), both.reshaped(2 * group), 0);
      p.op->copy(a.reshaped(group), both.reshaped(2 * group), group);
    }
    p.op->delta_rule(y, rule, p.slots, {u, z, b, a});
    if (p.drop_finished_tokens(y)) p.add_to_stream(out, y);
  }
};

}  // namespace llamacore
