// A mixture of experts, with or without a shared expert that every token uses. Without one, the
// experts' sum goes straight to the stream, so there is no `post_norm`.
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
    if (!shared.gate) return add_routed(p, p.x);
    const Rows y = shared_expert(p);
    add_routed(p, y);
    p.add_to_stream(y);
  }

 private:
  Rows shared_expert(Pass& p) const {
    const Rows y = p.rows(Scratch::kY, p.x.width);
    p.linear({{y, shared.down}}, p.glu(shared, activation, p.input()));
    p.norm(y, shared_norm);
    if (shared_gate) {
      const Rows gate = p.rows(Scratch::kGate, 1);
      p.linear({{gate, shared_gate}}, p.input());
      p.op->modulate(y, {Activation::kSigmoid, 0}, gate);
    }
    return y;
  }

  void add_routed(Pass& p, Rows sum) const {
    const Rows scores = p.rows(Scratch::kGate, router.rows());
    const Rows out = routed_norm ? p.rows(Scratch::kZ, sum.width) : sum;
    p.linear({{scores, router}}, p.input(router_norm));
    p.op->route(experts, scores);
    const int hidden = experts.each[0].gate.rows();
    const Rows f = p.rows(Scratch::kF, experts.used * hidden).reshaped(hidden);
    p.op->expert_glu(f, experts, activation, p.input(routed_input_norm));
    p.op->expert_sum(out, experts, f, !routed_norm);
    p.norm(out, routed_norm);
    if (routed_norm) p.op->add(sum, out);
  }
};

}  // namespace llamacore
