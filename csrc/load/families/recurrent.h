// What the builders of several publishers' recurrent layers have in common.
#pragma once

#include "load/builder.h"

namespace llamacore::families {

// Reads the filter of a convolution whose taps are known, and its bias if it may have one and does.
void read_convolution(Builder& b, Convolution& out, const std::string& tensor, int channels, bool biased);
// Appends a Mamba-2 block.
void mamba(Builder& b);

}  // namespace llamacore::families
