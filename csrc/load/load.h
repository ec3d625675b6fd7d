// Each checks a file and describes what it holds. No matrix is read yet.
#pragma once

#include "gguf/gguf.h"
#include "model/adapter.h"
#include "model/draft_spec.h"

namespace llamacore {

std::unique_ptr<Spec> read_model(const Gguf& file);
std::shared_ptr<Adapter> read_adapter(const Gguf& file, const Spec& model);
// The file may be the model's own.
std::unique_ptr<DraftSpec> read_draft_head(const Gguf& file, const Spec& model);

}  // namespace llamacore
