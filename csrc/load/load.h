// Each checks a file and describes what it holds. No matrix is read yet.
#pragma once

#include "gguf/gguf.h"
#include "model/adapter.h"

namespace llamacore {

std::unique_ptr<Spec> read_model(const Gguf& file);
std::shared_ptr<Adapter> read_adapter(const Gguf& file, const Spec& model);

}  // namespace llamacore
