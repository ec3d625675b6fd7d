// The two ends of a draft head.
#pragma once

#include <algorithm>

#include "model/pass.h"

namespace llamacore {

// Follows the embedding, and starts the stream again as projection([norm(embedding), norm(earlier state)]).
// If the model has several streams, each starts from its own part of the state.
struct DraftInputBlock final : Block {
  Norm embedding_norm, state_norm;
  Linear projection;
  int streams = 1;

  std::vector<Stack> matrices() const override { return list({projection.weight}); }

  // The states come from the host, so the two halves are joined there.
  void forward(Pass& p) const override {
    using enum Scratch;
    const int width = p.x.width;
    const Rows both = p.host.rows(kF, p.x.count * streams, 2 * width);
    // Each of the rows, once it is normed, fills one half of `each` rows of `both`.
    const auto join = [&](Rows rows, const Norm& norm, int each, int column) {
      if (norm) p.host.norm(rows, norm, rows);
      for (int row = 0; row < both.count; ++row)
        std::copy_n(rows.reshaped(width)[row / each], width, both[row] + column);
    };
    const Rows embeddings = p.host.rows(kY, p.x.count, width);
    p.op->download(embeddings.data, p.x);
    join(embeddings, embedding_norm, streams, 0);
    const Rows states = p.host.rows(kY, p.x.count, streams * width);
    p.host.upload(states, p.batch.earlier_states.data());
    join(states, state_norm, 1, width);

    const Rows in = p.rows(kF, streams * both.width).reshaped(both.width);
    if (!p.op->on_host()) p.op->upload(in, both.data);
    Rows& out = streams > 1 ? p.layer_inputs : p.x;
    out = p.rows(streams > 1 ? kInputs : kX, streams * projection.rows());
    p.linear({{out.reshaped(projection.rows()), projection}}, in);
  }
};

// Gives each row both results: a state, and the logits of as many of the first tokens as there is room for.
struct DraftOutputBlock final : Block {
  const Matrix* logits = nullptr;
  Linear projection;         // to the model's width, if the head has another
  bool has_streams = false;  // those are its state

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
    projection ? deliver(kHidden, projection)
               : p.op->download(p.batch.results[kHidden].data, has_streams ? p.layer_inputs : h);
  }
};

}  // namespace llamacore
