// A matrix on a GPU, repacked losslessly with its codes at their own bit width. kernels/weights.cl reads it.
//
// A panel of 8 rows is a run of tiles of 128 columns. Each of a tile's 32 lanes has a chunk: lane 4r + c has
// columns 32c to 32c + 31 of row r. The chunks are cut into planes, in which the lanes lie side by side:
// - 16 bytes, as often as needed: floats, bytes, or 4 bits, where word i has columns 8i to 8i + 3 in its low
//   nibbles
// - 8 bytes, for 2 more bits: word i has columns 16i + 4s to 16i + 4s + 3 at bit 2s of its bytes
// - 4 bytes, for 1 more bit: columns 4s to 4s + 3 are at bit s of its bytes
// - the chunk's scales, in planes of 4, 2 or 1 bytes. Chunks of one block may share them.
//
// In a nested format, every two tiles follow a word for each row, with its block's two float16 scales.
//
// A codebook format keeps its indexes, since plain codes would take half as much memory again. In place of
// codes, a chunk has the low byte of each index, and then, but for IQ1, a word of signs: columns 4j to 4j + 3
// are at bit j / 2 + j % 2 * 4 of its bytes. In place of scales it has a string of bits, with the scales, the
// indexes' high bits, and for IQ1 whether the weights move down. Where the eighth signs follow from the other
// seven, their place in the word has the string's first four bits.
//
// The codebook follows the last panel of a stack, with a byte for each column of an entry: its magnitude, or
// for IQ1 its code. Each panel starts with the distance to it. It is not a constant of the program, because
// NVIDIA's constant memory serves the threads of a warp one address at a time.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "quant/format.h"

namespace llamacore {

struct TileFormat {
  Type type;
  int bits, zero;  // `bits` is also the number of words in a chunk, without its scales
  int sub_bytes;   // of a chunk's scales
  int parts;       // of a chunk, each with its own scale
  bool nested, mins;
  int sharing = 1;     // chunks that have their scales in common
  int index_bits = 0;  // in a codebook format
  int sign_bits = 0;   // that such a format stores for 8 columns
  int divisor = 1;     // of its scales

  size_t panel_bytes(int cols) const;
  // The same as macros.
  std::string defines() const;
  // What follows the last panel of a stack: the codebook, or else a tile of zeros if a panel's tiles are odd
  // and the kernels read them in twos, as those for tensor cores do.
  std::vector<uint8_t> trailer(int cols, bool in_twos) const;
};

std::span<const TileFormat> tile_formats();
const TileFormat& tile_format(const Format& format);

// `source` has up to 8 rows as GGUF stores them. On the device, `panels_left` panels lie between this one's
// start and the codebook. Returns a bound on the magnitudes of the finite scales and of 2^-20 times the
// mins, or in BF16 on those of the weights.
float pack_tiles(uint8_t* panel, const Format& format, const uint8_t* source, int rows, int cols,
                 size_t panels_left);

}  // namespace llamacore
