// Multi-head or grouped-query attention over the KV cache.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct AttentionBlock : Block {
  Linear wq, wk, wv, wo;  // without `wk` it reads an earlier block's cache, and without `wv` values are keys
  bool gated = false;     // `wq` gives each head a query and then a gate for its result
  Linear wg;              // or the gates have a matrix of their own
  bool rotates = true;    // Builder::rope gives it RoPE
  std::optional<Activation> clamp;  // of queries, keys and values
  Norm q_norm, k_norm;              // over all heads at once. Those of each head are in `attention`.
  Norm v_norm;
  Attention attention;

  std::vector<Stack> matrices() const override {
    return list({wq.weight, wk.weight, wv.weight, wg.weight, wo.weight});
  }
  const Attention* kv_cache() const override { return &attention; }
  std::optional<Obstacle> obstacle(Accelerator& gpu, CacheTypes types) const override {
    return gpu.obstacle(attention, types);
  }

  void forward(Pass& p) const override {
    using enum Scratch;
    Rows q = p.rows(gated ? kUp : kQ, wq.rows());
    const Rows k = p.rows(kK, wk.rows()), v = p.rows(kV, (wv ? wv : wk).rows());
    p.linear({{q, wq}, {k, wk}, {v, wv}}, p.input());
    for (const Rows each : {q, k, v}) p.apply(each, clamp);
    if (wk) {
      if (!wv) p.op->copy(v, k, 0);
      p.norm(k, k_norm);
      p.norm(v, v_norm);
    }
    const bool stores_first = wk && p.drops_tokens();
    if (stores_first) p.op->store(attention, p.slots, k, v);
    if (!p.drop_finished_tokens(q)) return;

    const Rows out = p.rows(kA, wo.weight->cols), gate = gated || wg ? p.rows(kGate, out.width) : Rows();
    if (wg) p.linear({{gate, wg}}, p.input());
    if (gated) {
      const int size = attention.key_size;
      const Rows both = q.reshaped(2 * size);
      q = p.rows(kQ, out.width);
      p.op->copy(q.reshaped(size), both, 0);
      p.op->copy(gate.reshaped(size), both, size);
    }
    p.norm(q, q_norm);
    wk && !stores_first ? p.op->store_and_attend(out, attention, p.slots, q, k, v)
                        : p.op->attend(out, attention, p.slots, q);
    if (gated || wg) p.op->modulate(out, {Activation::kSigmoid, 0}, gate);
    p.add_to_stream(wo, out);
  }
};

}  // namespace llamacore
