// Hyper-connections: several residual streams, which lie side by side in Pass::layer_inputs. Before a block
// they are mixed into its input, and after it each gains a share of its result (Block::replaces).
#pragma once

#include "model/pass.h"

namespace llamacore {

// Each stream starts as a copy of the embedding.
struct StreamsStartBlock final : Block {
  int count = 0;

  std::vector<Stack> matrices() const override { return {}; }
  void forward(Pass& p) const override {
    p.layer_inputs = p.rows(Scratch::kInputs, count * p.x.width);
    p.op->repeat(p.layer_inputs.reshaped(p.x.width), p.x);
  }
};

// With n = norm(streams), the input is the sum over the streams of n sigmoid(gates(n)).
struct StreamsMixBlock final : Block {
  Norm norm;
  FeedForward gates;  // of low rank, with SiLU and without `up`

  std::vector<Stack> matrices() const override { return list({gates.gate.weight, gates.down.weight}); }
  std::optional<Obstacle> obstacle(Accelerator& gpu, CacheTypes /*types*/) const override {
    return gpu.obstacle(norm);
  }

  void forward(Pass& p) const override {
    using enum Scratch;
    const Rows n = p.rows(kA, gates.down.rows()), g = p.rows(kGate, n.width), one = p.rows(kY, p.x.width);
    p.op->norm(n, norm, p.layer_inputs);
    p.linear({{g, gates.down}}, p.glu(gates, {Activation::kSilu, 0}, n));
    p.op->modulate(n, {Activation::kSigmoid, 0}, g);
    p.op->copy(p.x, n, 0);
    for (int first = one.width; first < n.width; first += one.width) {
      p.op->copy(one, n, first);
      p.op->add(p.x, one);
    }
  }
};

// Stream k gains the result times 2 sigmoid(inject norm(streams))[k].
struct StreamsInjectBlock final : Block {
  Norm norm;
  Linear inject;

  std::vector<Stack> matrices() const override { return list({inject.weight}); }

  void forward(Pass& p) const override {
    using enum Scratch;
    const Rows wide = p.rows(kA, p.layer_inputs.width), gates = p.rows(kGate, inject.rows());
    p.op->norm(wide, norm, p.layer_inputs);
    p.linear({{gates, inject}}, wide);
    p.op->apply(p.x, {Activation::kScale, 2});
    p.op->repeat(wide.reshaped(p.x.width), p.x);
    p.op->modulate(wide.reshaped(p.x.width), {Activation::kSigmoid, 0}, gates.reshaped(1));
    p.op->add(p.layer_inputs, wide);
  }
};

}  // namespace llamacore
