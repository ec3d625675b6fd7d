// Multi-head latent attention. The cache holds one latent vector and one rotated key for all heads. A head's
// keys and values are linear in the latent, so their matrices move to its query and to its result.
#pragma once

#include <utility>

#include "model/blocks/attention.h"

namespace llamacore {

// `wk` gives the rotated key, and `wv` and `v_norm` the latent.
struct LatentAttentionBlock final : AttentionBlock {
  Linear wq_down;                              // if it is there, `wq` takes its result through `q_norm`
  std::vector<Linear> to_latent, from_latent;  // of each head

  std::vector<Stack> matrices() const override {
    std::vector<Stack> all = list({wq_down.weight, wq.weight, wk.weight, wv.weight, wo.weight});
    for (const std::vector<Linear>* heads : {&to_latent, &from_latent}) {
      Stack& stack = all.emplace_back();
      for (const Linear& head : *heads) stack.push_back(head.weight);
    }
    return all;
  }

  void forward(Pass& p) const override {
    using enum Scratch;
    const Linear& first = wq_down ? wq_down : wq;
    Rows q = p.rows(kGate, first.rows());
    const Rows key = p.rows(kK, wk.rows()), latent = p.rows(kV, wv.rows());
    p.linear({{q, first}, {latent, wv}, {key, wk}}, p.input());
    p.norm(latent, v_norm);
    p.op->store(attention, p.slots, key, latent);
    if (!p.drop_finished_tokens(q)) return;

    if (wq_down) {
      const Rows low_rank = std::exchange(q, p.rows(kUp, wq.rows()));
      p.norm(low_rank, q_norm);
      p.linear({{q, wq}}, low_rank);
    }
    const Rows wide = p.rows(kQ, attention.heads * attention.query_size());
    const Rows sums = p.rows(kA, attention.heads * attention.value_size), out = p.rows(kF, wo.weight->cols);
    p.op->linear_heads(wide, to_latent, q);
    p.op->attend(sums, attention, p.slots, wide);
    p.op->linear_heads(out, from_latent, sums);
    p.add_to_stream(wo, out);
  }
};

}  // namespace llamacore
