// The two ends of a draft head.
#pragma once

#include <algorithm>

#include "model/pass.h"

namespace llamacore {

// Follows the embedding, and starts the stream again as projection([norm(embedding), norm(earlier state)]).
struct DraftInputBlock final : Block {
  Norm embedding_norm, state_norm;
  Linear projection;

  std::vector<Stack> matrices() const override { return list({projection.weight}); }

  // The states come from the host, so the two halves are joined there.
  void forward(Pass& p) const override {
    using enum Scratch;
    const int count = p.x.count, width = p.x.width;
    const Rows half = p.host.rows(kY, count, width), both = p.host.rows(kF, count, 2 * width);
    const auto join = [&](const Norm& norm, int column) {
      if (norm) p.host.norm(half, norm, half);
      for (int row = 0; row < count; ++row) std::copy_n(half[row], width, both[row] + column);
    };
    p.op->download(half.data, p.x);
    join(embedding_norm, 0);
    p.host.upload(half, p.batch.earlier_states.data());
    join(state_norm, width);

    const Rows in = p.rows(kF, both.width);
    if (!p.op->on_host()) p.op->upload(in, both.data);
    p.x = p.rows(kX, projection.rows());
    p.linear({{p.x, projection}}, in);
  }
};

// Gives each row both results: a state, and the logits of as many of the first tokens as there is room for.
struct DraftOutputBlock final : Block {
  const Matrix* logits = nullptr;
  Linear projection;  // to the model's width, if the head has another

  std::vector<Stack> matrices() const override { return list({logits, projection.weight}); }

  void forward(Pass& p) const override {
    const Rows h = p.normed_input();
    Matrix part = *logits;
    part.rows = p.batch.results[kLogits].width;
    const auto deliver = [&](Output kind, const Linear& linear) {
      const Rows to = p.batch.results[kind];
      const Rows out = p.op->on_host() ? to : p.rows(Scratch::kResults, to.width);
      p.linear({{out, linear}}, h);
      if (!p.op->on_host()) p.op->download(to.data, out);
    };
    deliver(kLogits, {&part, {}});
    projection ? deliver(kHidden, projection) : p.op->download(p.batch.results[kHidden].data, h);
  }
};

}  // namespace llamacore
