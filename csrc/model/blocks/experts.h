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
  Linear latent_down, latent_up;  // to and from the routed experts, if they are narrower than the stream

  std::vector<Stack> matrices() const override {
    return list({shared.gate.weight, shared.up.weight, shared.down.weight, shared_gate.weight, router.weight,
                 latent_down.weight, latent_up.weight});
  }
  const Experts* routed_experts() const override { return &experts; }

  void forward(Pass& p) const override {
    // If the host runs the routed experts, the GPU can meanwhile run the shared one.
    const std::optional<Choice> sent =
        p.op->fetch(experts, p.x.count) ? std::nullopt : std::optional(send_to_host(p));
    const Rows sum = shared.gate ? shared_expert(p) : p.x;
    const bool adds = !sent && !routed_norm && !latent_up;
    const Rows out = adds ? sum : p.rows(Scratch::kZ, routed_width());
    if (sent) {
      const Rows results = p.host.rows(Scratch::kZ, out.count, out.width);
      run(p.host, results, *sent, false);
      p.op->upload(out, results.data);
    } else {
      run(*p.op, out, choose(p, p.rows(Scratch::kGate, router.rows())), adds);
    }
    p.norm(out, routed_norm);
    if (!adds) latent_up ? p.linear({{sum, latent_up, true}}, out) : p.op->add(sum, out);
    if (shared.gate) p.add_to_stream(sum);
  }

 private:
  // Of one round of the experts, whose activations are many times the size of the stream.
  static constexpr int kMostTokens = 1024;

  // The router's scores, and the input of the experts.
  struct Choice {
    Rows scores;
    Input in;
  };

  int routed_width() const { return experts.each[0].down.rows(); }

  Choice choose(Pass& p, Rows scores) const {
    p.linear({{scores, router}}, p.input(router_norm));
    if (!latent_down) return {scores, p.input(routed_input_norm)};
    const Rows latent = p.rows(Scratch::kA, routed_width());
    p.linear({{latent, latent_down}}, p.input());
    return {scores, latent};
  }

  // The normed input and the scores share a buffer, so that one transfer takes both.
  Choice send_to_host(Pass& p) const {
    const auto split = [&](Rows both) {
      const Rows all = both.reshaped(1);
      const auto inputs = p.x.count * routed_width();
      return Choice{all.part(inputs, all.count).reshaped(router.rows()),
                    all.part(0, inputs).reshaped(routed_width())};
    };
    const Rows from = p.rows(Scratch::kGate, routed_width() + router.rows());
    const Rows to = p.host.rows(Scratch::kGate, from.count, from.width);
    const Choice parts = split(from);
    const Input in = choose(p, parts.scores).in;
    in.norm != nullptr ? p.op->norm(parts.in.rows, *in.norm, in.rows) : p.op->copy(parts.in.rows, in.rows, 0);
    p.op->download(to.data, from);
    return split(to);
  }

  void run(Ops& op, Rows out, const Choice& choice, bool add) const {
    for (int first = 0; first < out.count; first += kMostTokens) {
      const int end = std::min(first + kMostTokens, out.count);
      const Rows f = op.rows(Scratch::kF, (end - first) * experts.used, experts.each[0].gate.rows());
      Input in = choice.in;
      in.rows = in.rows.part(first, end);
      op.route(experts, choice.scores.part(first, end));
      op.expert_glu(f, experts, activation, in);
      op.expert_sum(out.part(first, end), experts, f, add);
    }
  }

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
};

}  // namespace llamacore
