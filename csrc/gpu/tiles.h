// A matrix on a GPU, repacked losslessly with its codes at their own bit width. kernels/weights.cl reads it.
//
// A panel of 8 rows is a run of tiles of 128 columns. Each of a tile's 32 lanes has a chunk: lane 4r + c has
// columns 32c to 32c + 31 of row r. The chunks are cut into planes, in which the lanes lie side by side:
// - 16 bytes, as often as needed: floats, bytes, or 4 bits, where word i has columns 8i to 8i + 3 in its low
//   nibbles
// - 8 bytes, for 2 more bits: word i has columns 16i + 4s to 16i + 4s + 3 at bit 2s of its bytes
// - 4 bytes, for 1 more bit: columns 4s to 4s + 3 are at bit s of its bytes
// - the chunk's scales
//
// In a nested format, every two tiles follow a word for each row, with its block's two float16 scales.
#pragma once

#include <span>
#include <string>

#include "quant/format.h"

namespace llamacore {

struct TileFormat {
  Type type;
  int bits, zero;
  int sub_bytes;  // of a chunk's scales
  int parts;      // of a chunk, each with its own scale
  bool nested, mins;

  size_t panel_bytes(int cols) const;
  // The same as macros.
  std::string defines() const;
};

std::span<const TileFormat> tile_formats();
// Null if no GPU kernel reads it.
const TileFormat* tile_format(const Format& format);

// `source` has up to 8 rows as GGUF stores them. Returns a bound on the magnitude of the finite weights.
float pack_tiles(uint8_t* panel, const Format& format, const uint8_t* source, int rows, int cols);

}  // namespace llamacore
