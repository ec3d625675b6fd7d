#include "load/families/families.h"

namespace llamacore::families {

void falcon(Builder& b) {
  b.gelu(/*exact=*/true);
  while (b.next_layer()) {
    b.attention(b.norm(b.has("attn_norm_2") ? "attn_norm_2" : "attn_norm"));
    b.feed_forward(b.norm("attn_norm"), FfnGate::kNone).parallel = true;
  }
  b.rope();
  b.head();
}

}  // namespace llamacore::families
