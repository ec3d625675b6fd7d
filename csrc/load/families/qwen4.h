// What `qwen4exp` has beyond Qwen3.5.
#pragma once

#include <functional>

#include "load/builder.h"

namespace llamacore::families {

// The blocks that work on several residual streams.
class Streams {
 public:
  // Starts them from the embedding. A draft head starts its own.
  explicit Streams(Builder& builder);

  // Appends the block that `add` makes, between the mixing of its input and the injection of its result.
  void around(const std::string& prefix, const std::function<Block&()>& add);
  // Returns the matrix that injects, if it is asked for.
  Linear mix(const std::string& prefix, bool injects);
  // Does nothing unless this layer has n-gram embeddings.
  void add_ngrams();

 private:
  Norm norm(const std::string& tensor, float scale = 1);
  Norm mixing_norm(const std::string& prefix) {
    return norm(prefix + "_norm", 1 / static_cast<float>(count_));
  }

  Builder& b_;
  int count_, width_;  // the width is that of all streams
};

// Null unless this layer's attention is sparse. Its RoPE is left to the caller.
Indexer* add_indexer(Builder& b);

}  // namespace llamacore::families
