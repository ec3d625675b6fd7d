#include <algorithm>

#include "load/families/families.h"
#include "load/load.h"

namespace llamacore {
namespace {

void check_is_model(const Gguf& file) {
  const std::string_view kind = file.string("general.type").value_or("model");
  const auto has_tensor = [&](std::string_view part) {
    return std::ranges::any_of(file.tensors(),
                               [&](const Tensor& each) { return each.name.find(part) != std::string::npos; });
  };
  const char* what = nullptr;
  if (kind == "adapter") {
    what =
        "is a LoRA adapter, not a model. Give the base model that it was trained on, and pass this as its "
        "lora";
  } else if (kind == "imatrix") {
    what = "is an importance matrix, not a model. Give the model that it was made from";
  } else if (kind == "mmproj" || file.string("general.architecture") == "clip") {
    what = "is an image or audio projector, not a language model. Give the model's main file";
  } else if (file.string("general.architecture") == "gemma4-assistant" ||
             (has_tensor(".nextn.") && !has_tensor("blk.0."))) {
    what = "is a draft head, not a model. Give the model's main file, and this one as its draft_head";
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
  for (const Tensor& tensor : file.tensors()) {
    if (tensor.name.starts_with("v.") || tensor.name.starts_with("mm.") || tensor.name.ends_with(".ssm_dt"))
      refuse(text("the tensor '", tensor.name, "'"));
  }
  const std::string norm = text(architecture, ".attention.layer_norm_");
  if (file.entry(norm + "rms_epsilon") == nullptr && file.entry(norm + "epsilon") == nullptr)
    refuse(text("no key '", norm, "rms_epsilon'"));
}

void check_direction(const Loader& loader, const Spec& spec) {
  for (const auto& block : spec.blocks) {
    const Attention* a = block->kv_cache();
    const bool one_way =
        block->recurrent() || (a != nullptr && (a->slides || !block->owns_kv_cache() || !a->slopes.empty()));
    if (one_way && !spec.causal) {
      loader.unsupported(
          "has bidirectional attention with sliding, shared or recurrent layers or ALiBi, which llamacore "
          "does not run");
    }
  }
}

}  // namespace

std::unique_ptr<Spec> read_model(const Gguf& file) {
  check_is_model(file);
  const std::optional<std::string_view> name = file.string("general.architecture");
  if (!name) fail<ModelFileError>(file.path(), " is not a model: it has no general.architecture");
  for (const Entry& entry : file.entries()) {
    if (entry.key.starts_with("prism.hadamard.")) {
      fail<UnsupportedModelError>(file.path(), " has rotated weights ('", entry.key,
                                  "'), which llamacore does not run");
    }
  }
  if (name == "gptoss") check_not_ollama(file, *name);
  std::string known;
  for (const families::Family& family : families::kAll) {
    known += text(known.empty() ? "" : ", ", family.name);
    if (family.name != *name) continue;
    check_not_ollama(file, *name);
    auto spec = std::make_unique<Spec>();
    spec->architecture = *name;
    Loader loader(file, *name, spec->matrices);
    Builder builder(loader, *spec, family.norms);
    family.build(builder);
    // A pass picks the rows of its outputs after the last such block.
    if (std::ranges::none_of(spec->blocks, &Block::kv_cache) &&
        std::ranges::none_of(spec->blocks, &Block::recurrent))
      loader.invalid("it has no attention or recurrent layer");
    check_direction(loader, *spec);
    loader.check_all_used();
    return spec;
  }
  fail<UnsupportedModelError>(file.path(), " has the architecture '", *name,
                              "', and llamacore runs: ", known);
}

}  // namespace llamacore
