// Between rows as GGUF stores them and panels (panel_order.h).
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
