// The first block, which starts the residual stream from the tokens.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct EmbeddingBlock final : Block {
  const Matrix *tokens = nullptr, *positions = nullptr, *segments = nullptr;

  std::vector<Stack> matrices() const override { return list({tokens, positions, segments}); }

  void forward(Pass& p) const override {
    const auto add = [&](const Matrix& table, std::span<const int32_t> ids) {
      const Rows y = p.rows(Scratch::kY, table.cols);
      p.gather(y, table, ids);
      p.add_to_stream(y);
    };
    p.x = p.rows(Scratch::kX, tokens->cols);
    p.gather(p.x, *tokens, p.batch.tokens);
    // RoBERTa has one segment, which both texts of a pair take.
    if (segments != nullptr)
      add(*segments, segments->rows > 1 ? p.batch.segments : std::vector<int32_t>(p.slots.size()));
    if (positions != nullptr) add(*positions, p.batch.positions);
  }
};

}  // namespace llamacore
