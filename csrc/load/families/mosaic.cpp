#include "load/families/families.h"

namespace llamacore::families {

void mpt(Builder& b) {
  if (b.has("position_embd")) b.learned_positions();
  b.gelu(/*exact=*/true);
  gpt2_layers(b, b.file.number("attention.max_alibi_bias", 0));
}

}  // namespace llamacore::families
