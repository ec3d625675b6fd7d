#include "load/families/families.h"

namespace llamacore::families {

void glm4moe(Builder& b) {
  const int dense = b.file.count_or_none("leading_dense_block_count", b.spec.layers);
  while (b.next_layer()) {
    AttentionBlock& attention = b.attention(b.norm("attn_norm"));
    if (b.has("attn_q_norm")) b.query_key_norms(attention);
    if (b.layer < dense) {
      b.feed_forward(b.norm("post_attention_norm"));
      continue;
    }
    ExpertsBlock& block = b.experts(b.norm("post_attention_norm"));
    b.routing(block, /*sigmoid=*/true, /*normalized=*/false);
    b.shared_expert(block);
  }
  b.rope();
  b.head();
}

}  // namespace llamacore::families
