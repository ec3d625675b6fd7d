// A panel interleaves kPanelRows rows without changing a bit of their blocks. A block is a run of 4-byte
// words with float16 scales before or after, and the word or scale at byte `o` of row r's block goes to
// byte kPanelRows * o + r * its size. A vector load then has one row in each lane, and 4 columns in a word.
#pragma once

#include <cstddef>
#include <cstdint>

#include "quant/format.h"

namespace llamacore {

// `source` has `rows` rows, at most kPanelRows. The panel's other rows become zeros.
void pack_panel(uint8_t* panel, const Format& format, const uint8_t* source, int rows, size_t row_bytes);

// Recovers one row as GGUF stores it.
void unpack_row(uint8_t* out, const Format& format, const uint8_t* panel, int row, size_t row_bytes);

}  // namespace llamacore
