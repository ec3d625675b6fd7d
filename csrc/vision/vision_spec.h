// An image encoder is a sequence of blocks too. Its tokens are the patches of one image.
#pragma once

#include "gguf/gguf.h"
#include "model/batch.h"

namespace llamacore {

struct VisionSpec : Spec {
  int patch_values = 0;  // the numbers of one patch
  int merged = 1;        // so many consecutive patches become one row of the result
  int planes = 1;        // of the result, as in ImageSpan
  int result_width = 0;
  bool windowed = false;  // some layers attend only within windows
};

namespace mmproj {
// Checks an mmproj file and describes its encoder.
std::unique_ptr<VisionSpec> read_encoder(const Gguf& file);
}  // namespace mmproj

// One image, as the Python package has cut it up. Each member has a row for each patch.
struct Patches {
  int count = 0;
  std::span<const float> pixels;
  std::span<const float> positions;  // the learned embeddings of their places, if the encoder has any
  std::span<const int32_t> places;   // row and column
  std::vector<int> windows;          // how many consecutive patches each has
};

// What the blocks of an encoder find in Pass::batch.
struct PatchBatch : Batch {
  using Batch::add_rope_tables_at;
  using Batch::Batch;

  const Patches* patches = nullptr;
  std::vector<Slot> window_slots;  // in which each window is a sequence of its own
  float* planes = nullptr;         // of the result
};

}  // namespace llamacore
