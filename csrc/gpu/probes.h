// Small problems with random numbers, for telling whether a back end is right and how fast it is.
// A check throws DeviceError if the two back ends disagree.
#pragma once

#include "model/backend.h"

namespace llamacore {

void check_rows(Backend& tested, Backend& reference);
void check_norm(Backend& tested, Backend& reference, const Norm& shape);
void check_shortlist(Backend& tested);
void check_gather(Backend& tested, Backend& reference, const Format& format);
void check_matmuls(Backend& tested, Backend& reference, const Format& format, int tokens);
// These two have F32 matrices. The router's bias only says whether there is one.
void check_experts(Backend& tested, Backend& reference, const Router& router);
void check_linear_heads(Backend& tested, Backend& reference);
void check_convolution(Backend& tested, Backend& reference);
void check_scan(Backend& tested, Backend& reference, const StateSpace& shape);

// These return a hash of the tested back end's results.
uint64_t check_attention(Backend& tested, Backend& reference, const Attention& shape, CacheTypes types,
                         int queries);
uint64_t check_delta_rule(Backend& tested, Backend& reference, const DeltaRule& shape);
uint64_t matmul_bits(Backend& tested, const Format& format);

// The shortest of a few timings of a matmul with a square Q4_0 matrix.
double time_matmul(Backend& backend, int size, int tokens);

}  // namespace llamacore
