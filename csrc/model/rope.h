#pragma once

#include "model/loader.h"
#include "model/spec.h"

namespace llamacore {

struct RopeDefaults {
  bool sliding_apart = false;  // sliding layers have a RoPE of their own
  bool yarn_truncate = true;   // the ends of YaRN's ramp are rounded to whole pairs
};

// The file's rotary frequencies, with its divisors and linear or YaRN scaling folded in.
Rope read_rope(Loader& file, int head_size, int context_length, const RopeDefaults& defaults);
// Those of Gemma's sliding layers, which are never scaled.
Rope read_sliding_rope(const Loader& file, int head_size);

// Writes the cosine and sine of each pair's angle, side by side. Angles are taken in double precision,
// since positions keep counting up in a context that shifts.
void rope_turn(float* out, const Rope& rope, bool long_context, int position);

}  // namespace llamacore
