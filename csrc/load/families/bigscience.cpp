#include "load/families/families.h"

namespace llamacore::families {

void bloom(Builder& b) {
  b.embedding.sum_norm = b.norm("token_embd_norm");
  b.gelu();
  gpt2_layers(b, 8);
}

}  // namespace llamacore::families
