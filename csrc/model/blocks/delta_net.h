// A gated delta net: linear attention, with a recurrent state of fixed size in place of a KV cache.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct DeltaNetBlock final : Block {
  Linear qkv, gate, beta, alpha, out;
  DeltaRule rule;
  Norm head_norm;

  std::vector<Stack> matrices() const override {
    return list({qkv.weight, gate.weight, beta.weight, alpha.weight, out.weight});
  }
  bool recurrent() const override { return true; }
  size_t state_bytes(const Host& host) const override { return host.state_bytes(rule); }
  std::optional<Obstacle> obstacle(Accelerator& /*gpu*/, CacheTypes /*types*/) const override {
    return Obstacle{Obstacle::kNoKernel, "recurrent layers have no GPU kernel"};
  }

  void forward(Pass& p) const override {
    using enum Scratch;
    const Rows u = p.rows(kQ, qkv.rows()), z = p.rows(kGate, gate.rows());
    const Rows b = p.rows(kK, beta.rows()), a = p.rows(kV, alpha.rows());
    Rows y = p.rows(kA, z.width);
    p.linear({{u, qkv}, {z, gate}, {b, beta}, {a, alpha}}, p.input());
    p.op->delta_rule(y, rule, p.slots, u, b, a);
    p.norm(y, head_norm);
    p.op->modulate(y, {Activation::kSilu, 0}, z);
    if (p.drop_finished_tokens(y)) p.add_to_stream(out, y);
  }
};

}  // namespace llamacore
