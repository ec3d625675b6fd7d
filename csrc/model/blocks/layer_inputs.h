// Gemma 4's per-layer inputs: a second, short embedding of each token for each layer.
#pragma once

#include "model/pass.h"

namespace llamacore {

// Follows the embedding, and computes those of all layers: table_scale * table[token] + norm(projection x).
struct LayerEmbeddingBlock final : Block {
  const Matrix* table = nullptr;
  float table_scale = 1;
  Linear projection;
  Norm norm;

  std::vector<Stack> matrices() const override { return list({table, projection.weight}); }

  void forward(Pass& p) const override {
    p.layer_inputs = p.rows(Scratch::kInputs, table->cols);
    const Rows projected = p.rows(Scratch::kF, table->cols);
    p.gather(p.layer_inputs, *table, p.batch.tokens);
    p.op->apply(p.layer_inputs, {Activation::kScale, table_scale});
    p.linear({{projected, projection}}, p.input());
    p.norm(projected, norm);
    p.op->add(p.layer_inputs, projected);
  }
};

// Ends a layer: down(activation(gate x) * this layer's input).
struct LayerInputBlock final : Block {
  Linear gate, down;
  Activation activation{};

  std::vector<Stack> matrices() const override { return list({gate.weight, down.weight}); }

  void forward(Pass& p) const override {
    const Rows g = p.rows(Scratch::kGate, gate.rows()), f = p.rows(Scratch::kF, g.width);
    p.linear({{g, gate}}, p.input());
    p.op->copy(f, p.layer_inputs, layer * f.width);
    p.op->modulate(f, activation, g);
    p.add_to_stream(down, f);
  }
};

}  // namespace llamacore
