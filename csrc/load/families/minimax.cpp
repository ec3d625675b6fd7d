#include "load/families/families.h"

namespace llamacore::families {

void minimax_m2(Builder& b) {
  while (b.next_layer()) {
    AttentionBlock& block = b.attention(b.norm("attn_norm"));
    block.q_norm = b.norm("attn_q_norm", block.wq.rows());
    block.k_norm = b.norm("attn_k_norm", block.wk.rows());
    b.routing(b.experts(b.norm("ffn_norm")), /*sigmoid=*/true, /*normalized=*/true);
  }
  b.rope();
  b.head();
}

}  // namespace llamacore::families
