// Positions of a sequence that hold an image's rows of embeddings in place of tokens.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>

namespace llamacore {

// What RoPE rotates a position by: its time, row and column. In text all three are the same.
using Coordinates = std::array<int, 3>;

struct ImageSpan {
  // The layers in which its positions also see the later ones among them. It must then be in one pass.
  enum Bidirectional : uint8_t { kNowhere, kSlidingLayers, kAllLayers };

  int start = 0, count = 0;
  int columns = 1;  // of its grid, which is in raster order
  Bidirectional bidirectional = kNowhere;
  // [plane][position][width]. The first plane replaces the embeddings, and plane k + 1 is added to the stream
  // after layer k (deepstack). Only a pass that has some of the positions needs them.
  std::span<const float> rows;
  std::shared_ptr<const void> owner;  // of `rows`

  int end() const { return start + count; }
};

}  // namespace llamacore
