#include "load/families/families.h"

namespace llamacore::families {

void nomic_bert(Builder& b) {
  b.spec.causal = b.file.flag("attention.causal", false);
  if (b.has("token_types")) b.embedding.segments = b.file.table("token_types.weight", b.spec.width);
  b.embedding.sum_norm = b.norm("token_embd_norm");
  while (b.next_layer()) {
    b.attention({}).sum_norm = b.norm("attn_output_norm");
    b.feed_forward({}).sum_norm = b.norm("layer_output_norm");
  }
  b.rope();
  b.head(/*logits=*/false);
}

}  // namespace llamacore::families
