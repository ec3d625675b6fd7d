#pragma once

#include <memory>

#include "gguf/gguf.h"
#include "model/spec.h"

namespace llamacore {

// Checks the file against its architecture and describes the model. No matrix is read yet.
std::unique_ptr<Spec> build_spec(const Gguf& file);

}  // namespace llamacore
