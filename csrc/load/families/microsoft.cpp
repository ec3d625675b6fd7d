#include "load/families/families.h"

namespace llamacore::families {

void phi3(Builder& b) {
  while (b.next_layer()) {
    b.attention(b.norm("attn_norm"), b.slides());
    b.feed_forward(b.norm("ffn_norm"), FfnGate::kFused);
  }
  b.rope();
  b.head();
}

}  // namespace llamacore::families
