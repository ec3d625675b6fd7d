// What profiles and importance matrices record of a step.
#pragma once

#include <map>

#include "model/backend.h"

namespace llamacore {

struct Observations {
  // What a matrix has been multiplied with: each input column and its squares, summed over `count` tokens.
  struct Inputs {
    std::vector<double> sums, squares;
    int64_t count = 0;
  };

  bool wants_inputs = false;
  std::map<std::string, Inputs> inputs;   // by tensor, or NAME#e for an expert
  std::map<std::string, double> seconds;  // by operation; a matmul goes under the roles of its matrices
};

// Operations that pass each call on to `inner`, and record it. They wait for each, so a GPU is slower under
// them.
std::unique_ptr<Ops> observe(Ops& inner, Observations& seen);

}  // namespace llamacore
