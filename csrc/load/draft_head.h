#pragma once

#include "gguf/gguf.h"
#include "model/draft_spec.h"

namespace llamacore {

// The draft head for `model` in this file, which may be the model's own.
std::unique_ptr<DraftSpec> read_draft_head(const Gguf& file, const Spec& model);

}  // namespace llamacore
