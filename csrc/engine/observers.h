// What profiles and importance matrices record of a step.
#pragma once

#include <exception>
#include <map>
#include <optional>
#include <set>

#include "model/backend.h"

namespace llamacore {

// "NAME" for "NAME#e", which is matrix e of a stack.
inline std::string tensor_of(const std::string& matrix) { return matrix.substr(0, matrix.find('#')); }

// Ends a pass before the first operation that multiplies by one of the `wanted` tensors, by throwing Sprung.
struct Trap {
  struct Sprung : std::exception {};
  struct Input {
    std::vector<float> rows;   // an expert may have none
    bool has_opening = false;  // the first row is that of the text's first token
    // If the operation adds its result to what its output holds, its bias, which may be empty.
    std::optional<std::vector<float>> added_bias;
  };
  // By the names of the matrices that share each.
  using Inputs = std::map<std::set<std::string>, Input>;
  // The results of the GLUs that it has let pass, so that the next pass through their block can skip them.
  using Kept = std::map<const FeedForward*, std::vector<float>>;

  const std::set<std::string>& wanted;
  Kept& kept;
  Inputs inputs;
};

struct Observations {
  // What a matrix has been multiplied with: each input column and its squares, summed over `count` tokens.
  struct Inputs {
    std::vector<double> sums, squares;
    int64_t count = 0;
  };

  bool wants_inputs = false;
  std::map<std::string, Inputs> inputs;   // by tensor, or NAME#e for an expert
  std::map<std::string, double> seconds;  // by operation; a matmul goes under the roles of its matrices
  Trap* trap = nullptr;                   // gets the inputs in place of `inputs`
};

// Operations that pass each call on to `inner`, and record it. They wait for each, so a GPU is slower under
// them.
std::unique_ptr<Ops> observe(Ops& inner, Observations& seen);

}  // namespace llamacore
