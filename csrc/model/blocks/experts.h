// A mixture of experts, with or without a shared expert that every token uses.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct ExpertsBlock final : Block {
  Linear router;
  Experts experts;
  FeedForward shared;
  Linear shared_gate;  // one number, whose sigmoid scales the shared expert
  Activation activation{};
  // Gemma 4's. The first two take the place of `pre_norm`, and the last two act on each result.
  Norm router_norm, routed_input_norm, routed_norm, shared_norm;

  std::vector<Stack> matrices() const override {
    std::vector<Stack> stacks =
        list({shared.gate.weight, shared.up.weight, shared.down.weight, shared_gate.weight, router.weight});
    for (const auto part : {&FeedForward::gate, &FeedForward::up, &FeedForward::down}) {
      Stack& stack = stacks.emplace_back();
      for (const FeedForward& expert : experts.each) stack.push_back((expert.*part).weight);
    }
    return stacks;
  }
  std::optional<Obstacle> obstacle(Accelerator& gpu, CacheTypes /*types*/) const override {
    return gpu.obstacle(experts);
  }

  void forward(Pass& p) const override {
    const Rows h = p.normed_input();
    if (!shared.gate) return p.add_to_stream(routed(p, h));
    const Rows y = p.rows(Scratch::kY, h.width);
    p.linear({{y, shared.down}}, p.glu(shared, activation, h));
    p.norm(y, shared_norm);
    if (shared_gate) {
      const Rows gate = p.rows(Scratch::kGate, 1);
      p.linear({{gate, shared_gate}}, h);
      p.op->modulate(y, {Activation::kSigmoid, 0}, gate);
    }
    p.op->add(y, routed(p, h));
    p.add_to_stream(y);
  }

 private:
  Rows routed(Pass& p, Rows h) const {
    const Rows scores = p.rows(Scratch::kGate, router.rows()), out = p.rows(Scratch::kZ, h.width);
    p.linear({{scores, router}}, router_norm ? p.normed(router_norm) : h);
    p.op->route(experts, scores);
    const int hidden = experts.each[0].gate.rows();
    const Rows f = p.rows(Scratch::kF, experts.used * hidden).reshaped(hidden);
    p.op->expert_glu(f, experts, activation, routed_input_norm ? p.normed(routed_input_norm) : h);
    p.op->expert_sum(out, experts, f);
    p.norm(out, routed_norm);
    return out;
  }
};

}  // namespace llamacore
