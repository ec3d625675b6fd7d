#include "model/architectures.h"

#include <algorithm>

#include "base/error.h"
#include "model/families.h"

namespace llamacore {
namespace {

void check_is_model(const Gguf& file) {
  const std::string_view kind = file.string("general.type").value_or("model");
  const char* what = nullptr;
  if (kind == "adapter") {
    what =
        "is a LoRA adapter, not a model. Give the base model that it was trained on, and pass this as its "
        "lora";
  } else if (kind == "imatrix") {
    what = "is an importance matrix, not a model. Give the model that it was made from";
  } else if (kind == "mmproj" || file.string("general.architecture") == "clip") {
    what = "is an image or audio projector, not a language model. Give the model's main file";
  } else if (file.tensors().empty()) {
    what =
        "has no weights: it holds a vocabulary at most. Open it with Tokenizer.load, or give the whole model";
  }
  if (what != nullptr) fail<ModelFileError>(file.path(), " ", what);
}

// Ollama converts some models itself, to a layout that lacks keys and has other tensors.
void check_not_ollama(const Gguf& file, std::string_view architecture) {
  const auto refuse = [&](const std::string& sign) {
    fail<UnsupportedModelError>(file.path(), " has Ollama's own layout (", sign,
                                "), which llamacore does not run. ",
                                "Get this model's GGUF file or its checkpoint from the Hugging Face Hub");
  };
  if (architecture == "gptoss") refuse("the architecture 'gptoss'");
  if (std::ranges::find(families(), architecture, &Family::name) == families().end()) return;
  for (const Tensor& tensor : file.tensors()) {
    if (tensor.name.starts_with("v.") || tensor.name.starts_with("mm.") || tensor.name.ends_with(".ssm_dt"))
      refuse(text("the tensor '", tensor.name, "'"));
  }
  const std::string norm = text(architecture, ".attention.layer_norm_");
  if (file.entry(norm + "rms_epsilon") == nullptr && file.entry(norm + "epsilon") == nullptr)
    refuse(text("no key '", norm, "rms_epsilon'"));
}

void check_direction(const Gguf& file, const Spec& spec) {
  const auto both_ways = [](const Layer& l) { return !l.attention.causal; };
  const auto one_way = [](const Layer& l) {
    return l.recurrence || l.attention.slides || !l.wk || !l.attention.slopes.empty();
  };
  if (std::ranges::any_of(spec.layers, both_ways) && std::ranges::any_of(spec.layers, one_way)) {
    fail<UnsupportedModelError>(file.path(),
                                " has bidirectional attention with sliding, shared or recurrent ",
                                "layers or ALiBi, which llamacore does not run");
  }
}

}  // namespace

std::unique_ptr<Spec> build_spec(const Gguf& file) {
  check_is_model(file);
  const std::optional<std::string_view> name = file.string("general.architecture");
  if (!name) fail<ModelFileError>(file.path(), " is not a model: it has no general.architecture");
  for (const Entry& entry : file.entries()) {
    if (entry.key.starts_with("prism.hadamard.")) {
      fail<UnsupportedModelError>(file.path(), " has rotated weights ('", entry.key,
                                  "'), which llamacore does not run");
    }
  }
  check_not_ollama(file, *name);
  std::string known;
  for (const Family& family : families()) {
    known += text(known.empty() ? "" : ", ", family.name);
    if (family.name != *name) continue;
    auto spec = std::make_unique<Spec>();
    Loader loader(file, *name, spec->matrices);
    spec->architecture = *name;
    family.build(loader, *spec);
    check_direction(file, *spec);
    loader.check_all_used();
    return spec;
  }
  fail<UnsupportedModelError>(file.path(), " has the architecture '", *name,
                              "', and llamacore runs: ", known);
}

}  // namespace llamacore
