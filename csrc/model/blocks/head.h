// The last block, which turns the residual stream into the output that each token wants.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct HeadBlock final : Block {
  static constexpr int kMostResults = 1 << 25;  // that a device holds at once

  Linear logits;
  std::optional<Activation> logit_cap;
  Linear pooler, classifier;  // a reranker's scores are classifier(tanh(pooler x))

  std::vector<Stack> matrices() const override {
    return list({logits.weight, pooler.weight, classifier.weight});
  }

  void forward(Pass& p) const override {
    const Rows all = p.x;
    const std::span<const Slot> all_slots = p.slots;
    for (int first = 0; const Output kind : {kLogits, kHidden, kScores}) {
      const Rows out = p.batch.results[kind];
      for (int done = 0; done < out.count; done += p.x.count, first += p.x.count) {
        const int most = p.op->on_host() ? out.count : std::max(1, kMostResults / out.width);
        p.x = all.part(first, first + std::min(most, out.count - done));
        p.slots = all_slots.subspan(first, p.x.count);
        const Rows results = p.op->on_host() ? out : p.rows(Scratch::kResults, out.width);
        compute(p, results, kind);
        if (!p.op->on_host()) p.op->download(out[done], results);
      }
    }
  }

 private:
  void compute(Pass& p, Rows out, Output kind) const {
    if (kind == kLogits) {
      p.linear({{out, logits}}, p.input());
      return p.apply(out, logit_cap);
    }
    Rows h = p.normed_input();
    if (kind == kScores && pooler) {
      const Rows pooled = p.rows(Scratch::kF, pooler.rows());
      p.linear({{pooled, pooler}}, h);
      p.op->apply(h = pooled, {Activation::kCap, 1});
    }
    (kind == kScores && classifier) ? p.linear({{out, classifier}}, h) : p.op->copy(out, h, 0);
  }
};

}  // namespace llamacore
