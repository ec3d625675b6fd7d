// A draft head (multi-token prediction) is a short sequence of blocks. It takes a token and the model's final
// hidden state before that token, and gives logits for the next token and a state to go on with.
#pragma once

#include "model/spec.h"

namespace llamacore {

// The first block and the last may use the model's embeddings and output matrix.
struct DraftSpec : Spec {
  // Gemma 4's assistant has no KV cache. The `owner` of each of its attention blocks is a block of the model.
  bool reads_model_cache = false;
};

}  // namespace llamacore
