// A dense feed-forward network.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct FeedForwardBlock final : Block {
  FeedForward ffn;
  Activation activation{};

  std::vector<Stack> matrices() const override {
    return list({ffn.gate.weight, ffn.up.weight, ffn.down.weight});
  }
  void forward(Pass& p) const override { p.add_to_stream(ffn.down, p.glu(ffn, activation, p.input())); }
};

}  // namespace llamacore
