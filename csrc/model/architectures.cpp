#include "model/architectures.h"

#include <array>
#include <climits>
#include <cmath>

#include "base/error.h"
#include "model/loader.h"
#include "model/rope.h"

namespace llamacore {
namespace {

constexpr int kMaxLayers = 512;
constexpr int kMaxHeads = 1024;
constexpr int kMaxHeadSize = 1024;
constexpr int kMaxWidth = 1 << 20;

Attention read_attention(const Loader& file, int width, int layer) {
  Attention a;
  a.heads = file.count("attention.head_count", kMaxHeads, {}, layer);
  a.kv_heads = file.count("attention.head_count_kv", a.heads, a.heads, layer);
  a.key_size = file.count("attention.key_length", kMaxHeadSize, width / a.heads);
  a.value_size = file.count("attention.value_length", kMaxHeadSize, width / a.heads);
  if (a.heads % a.kv_heads != 0)
    file.invalid(text(a.heads, " heads cannot share ", a.kv_heads, " key heads"));
  const double scale = file.number("attention.scale", 0);
  a.scale = static_cast<float>(scale != 0 ? scale : 1 / std::sqrt(a.key_size));
  return a;
}

void read_qkv(Loader& file, const std::string& block, Layer& l, int width) {
  const Attention& a = l.attention;
  const int q = a.heads * a.key_size, k = a.kv_heads * a.key_size, v = a.kv_heads * a.value_size;
  if (file.has(block + "attn_qkv.weight")) {
    const std::vector<Linear> parts = file.linears(block + "attn_qkv", {q, k, v}, width);
    l.wq = parts[0], l.wk = parts[1], l.wv = parts[2];
  } else {
    l.wq = file.linear(block + "attn_q", q, width);
    l.wk = file.linear(block + "attn_k", k, width);
    l.wv = file.linear(block + "attn_v", v, width);
  }
}

void llama(Loader& file, Spec& spec) {
  if (file.number("expert_count", 0) > 0) {
    fail<UnsupportedModelError>("this llama model is a mixture of experts, which llamacore does not run");
  }
  const int width = spec.width = file.count("embedding_length", kMaxWidth);
  const auto epsilon = static_cast<float>(file.number("attention.layer_norm_rms_epsilon"));
  const auto norm = [&](const std::string& name) {
    return Norm{file.vector(name + ".weight", width), epsilon};
  };

  spec.context_length = file.count("context_length", INT_MAX);
  spec.vocab_size = file.rows_of("token_embd.weight");
  spec.embedding = file.matrix("token_embd.weight", spec.vocab_size, width);
  spec.layers.resize(file.count("block_count", kMaxLayers));
  for (int i = 0; Layer& l : spec.layers) {
    const std::string block = text("blk.", i, ".");
    const int hidden = file.count("feed_forward_length", kMaxWidth, {}, i);
    l.attention = read_attention(file, width, i++);
    if (l.attention.key_size != spec.layers[0].attention.key_size) file.invalid("its head sizes differ");
    l.attn_norm = norm(block + "attn_norm");
    read_qkv(file, block, l, width);
    l.wo = file.linear(block + "attn_output", width, l.attention.heads * l.attention.value_size);
    l.ffn_norm = norm(block + "ffn_norm");
    l.gate = file.linear(block + "ffn_gate", hidden, width);
    l.up = file.linear(block + "ffn_up", hidden, width);
    l.down = file.linear(block + "ffn_down", width, hidden);
  }
  spec.rope = read_rope(file, spec.layers[0].attention.key_size, spec.context_length);
  spec.final_norm = norm("output_norm");
  spec.head =
      file.has("output.weight") ? file.linear("output", spec.vocab_size, width) : Linear{spec.embedding, {}};
}

struct Architecture {
  std::string_view name;
  void (*build)(Loader&, Spec&);
};

constexpr auto kArchitectures = std::to_array<Architecture>({{"llama", llama}});

void check_is_model(const Gguf& file) {
  const std::string_view kind = file.string("general.type").value_or("model");
  const char* what = nullptr;
  if (kind == "adapter") {
    what = "is a LoRA adapter, not a model. Give the base model that it was trained on";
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
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    known += text(known.empty() ? "" : ", ", architecture.name);
    if (architecture.name != *name) continue;
    auto spec = std::make_unique<Spec>();
    Loader loader(file, *name, *spec);
    architecture.build(loader, *spec);
    loader.check_all_used();
    return spec;
  }
  fail<UnsupportedModelError>(file.path(), " has the architecture '", *name,
                              "', and llamacore runs: ", known);
}

}  // namespace llamacore
