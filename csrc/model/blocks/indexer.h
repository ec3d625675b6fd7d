// Precedes sparse attention, and picks the positions that each of its queries sees. A GPU tests its kernels
// together with those of that attention.
#pragma once

#include "model/pass.h"

namespace llamacore {

struct IndexerBlock final : Block {
  Linear wq, wk;
  Indexer indexer;

  std::vector<Stack> matrices() const override { return list({wq.weight, wk.weight}); }
  const Attention* kv_cache() const override { return &indexer.cache; }

  void forward(Pass& p) const override {
    const Rows q = p.rows(Scratch::kQ, wq.rows()), k = p.rows(Scratch::kK, wk.rows());
    p.linear({{q, wq}, {k, wk}}, p.input());
    p.op->select(indexer, p.slots, q, k);
  }
};

}  // namespace llamacore
