#include "load/families/families.h"

namespace llamacore::families {

void smollm3(Builder& b) {
  while (b.next_layer()) {
    b.attention(b.norm("attn_norm")).rotates = (b.layer + 1) % 4 != 0;
    b.feed_forward(b.norm("ffn_norm"));
  }
  b.rope({.pairs = Pairs::kNeighbours});
  b.head();
}

}  // namespace llamacore::families
