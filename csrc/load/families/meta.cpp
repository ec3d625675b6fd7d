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

}  // namespace llamacore::families
