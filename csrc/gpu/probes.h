// Small problems with random numbers, for telling whether a back end is right and how fast it is.
// A check throws DeviceError if the two back ends disagree.
#pragma once

#include "model/backend.h"

namespace llamacore {

void check_rows(Backend& tested, Backend& reference);
void check_gather(Backend& tested, Backend& reference, const Format& format);
void check_matmuls(Backend& tested, Backend& reference, const Format& format, int tokens);
// With F32 matrices.
void check_experts(Backend& tested, Backend& reference);
void check_attention(Backend& tested, Backend& reference, const Attention& shape, CacheTypes types,
                     int queries);
void check_delta_rule(Backend& tested, Backend& reference, int head_size, int taps);

// The shortest of a few timings of a matmul with a square Q4_0 matrix.
double time_matmul(Backend& backend, int size, int tokens);

}  // namespace llamacore
