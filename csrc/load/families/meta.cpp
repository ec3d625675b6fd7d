#include "load/families/families.h"

namespace llamacore::families {

// Mistral's models and SmolLM have this architecture too.
void llama(Builder& b) {
  while (b.next_layer()) {
    b.attention(b.norm("attn_norm"), b.slides());
    b.dense_or_experts(b.norm("ffn_norm"));
  }
  b.rope({.pairs = Pairs::kNeighbours});
  b.head();
}

void muse_glimmer(Builder& b) {
  const auto post_norm = [&](const char* tensor) {
    Norm norm = b.norm(tensor);
    norm.epsilon = 1e-8F;  // which no key states
    return norm;
  };
  b.embedding.sum_norm = b.uniform_norm(b.spec.width);
  while (b.next_layer()) {
    AttentionBlock& block = b.attention(b.norm("attn_norm"), b.slides(4));
    b.query_key_norms(block);
    block.rotates = block.slides();
    block.wg = b.linear("attn_gate", block.wo.weight->cols, b.spec.width);
    block.post_norm = post_norm("post_attention_norm");
    b.feed_forward(b.norm("ffn_norm")).post_norm = post_norm("post_ffw_norm");
  }
  b.rope({.pairs = Pairs::kNeighbours});
  HeadBlock& head = b.head();
  head.logit_scale = b.limit(Activation::kScale, "logit_scale");
  head.logit_cap = b.limit(Activation::kCap, "final_logit_softcapping");
}

}  // namespace llamacore::families
