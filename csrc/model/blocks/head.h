// The last block, which turns the residual stream into the output that each token wants.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct HeadBlock final : Block {
  static constexpr int kMostResults = 1 << 25;  // that a device holds at once

  Linear logits;
  std::optional<Activation> logit_scale, logit_cap;
  // A hidden state passes through both, if the model has them. They are linear, so they may precede pooling.
  Linear dense_up, dense_down;
  // A reranker's scores are classifier(pooler_norm(pooler_activation(pooler x))).
  Linear pooler, classifier;
  Activation pooler_activation{Activation::kCap, 1};
  Norm pooler_norm;
  bool pools_mean = false;  // x is the mean over the sequence's rows

  std::vector<Stack> matrices() const override {
    return list({logits.weight, dense_up.weight, dense_down.weight, pooler.weight, classifier.weight});
  }

  void forward(Pass& p) const override {
    const Rows all = p.x;
    const std::span<const Slot> all_slots = p.slots;
    for (int first = 0; const Output kind : {kLogits, kHidden, kScores}) {
      const Rows out = p.batch.results[kind];
      const int runs = kind == kLogits ? p.batch.listed_runs : 0,
                width = runs != 0 ? logits.rows() : out.width;
      for (int done = 0; done < out.count; done += p.x.count, first += p.x.count) {
        const int most = p.op->on_host() ? out.count : std::max(1, kMostResults / width);
        p.x = all.part(first, first + std::min(most, out.count - done));
        p.slots = all_slots.subspan(first, p.x.count);
        const Rows results = p.op->on_host() ? out : p.rows(Scratch::kResults, width);
        compute(p, results, kind);
        if (!p.op->on_host()) p.op->download(out[done], runs != 0 ? p.op->shortlist(results, runs) : results);
      }
    }
  }

 private:
  void compute(Pass& p, Rows out, Output kind) const {
    if (kind == kLogits) {
      p.linear({{out, logits}}, p.input());
      p.apply(out, logit_scale);
      return p.apply(out, logit_cap);
    }
    const Linear &first = kind == kScores ? pooler : dense_up,
                 &last = kind == kScores ? classifier : dense_down;
    Rows h = p.normed_input();
    if (kind == kScores && pools_mean) average(p, h);
    if (first) {
      const Rows inner = p.rows(Scratch::kF, first.rows());
      p.linear({{inner, first}}, h);
      h = inner;
    }
    if (kind == kScores && pooler) {
      p.op->apply(h, pooler_activation);
      p.norm(h, pooler_norm);
    }
    last ? p.linear({{out, last}}, h) : p.op->copy(out, h, 0);
  }

  // Gives every row the mean of its sequence's rows. This happens once in a pass, so the host does it.
  static void average(Pass& p, Rows rows) {
    const Rows copy = p.host.rows(Scratch::kZ, rows.count, rows.width);
    p.op->download(copy.data, rows);
    for (int first = 0, end = 0; first < rows.count; first = end) {
      std::vector<double> sums(rows.width);
      for (; end < rows.count && p.slots[end].sequence == p.slots[first].sequence; ++end) {
        for (int i = 0; i < rows.width; ++i) sums[i] += copy[end][i];
      }
      for (int row = first; row < end; ++row) {
        for (int i = 0; i < rows.width; ++i) copy[row][i] = static_cast<float>(sums[i] / (end - first));
      }
    }
    p.op->upload(rows, copy.data);
  }
};

}  // namespace llamacore
