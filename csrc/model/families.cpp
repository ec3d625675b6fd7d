// What sets each family apart. docs/families.md says how to add one.
#include "model/families.h"

#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "model/builder.h"

namespace llamacore {
namespace {

Curve times(double factor) { return {Curve::kScale, static_cast<float>(factor)}; }

// Nothing if the constant is 0.
std::optional<Curve> limited(Curve::Kind kind, double c) {
  return c > 0 ? std::optional(Curve{kind, static_cast<float>(c)}) : std::nullopt;
}

void dense_or_experts(Builder& b, const Loader& file) {
  file.flag("expert_count", false) ? b.experts() : b.feed_forward();
}

template <Pairs kPairs, bool kHeadNorms>
void llama(Loader& file, Spec& spec) {
  Builder b(file, spec);
  while (Layer* l = b.next_layer()) {
    l->attn_norm = b.norm("attn_norm");
    b.slide(0, 0);
    b.attention();
    if (kHeadNorms) b.query_key_norms();
    l->ffn_norm = b.norm("ffn_norm");
    dense_or_experts(b, file);
  }
  b.rope(kPairs);
  b.head();
}

void phi3(Loader& file, Spec& spec) {
  Builder b(file, spec);
  while (Layer* l = b.next_layer()) {
    l->attn_norm = b.norm("attn_norm");
    b.slide(0, 0);
    b.attention();
    l->ffn_norm = b.norm("ffn_norm");
    b.feed_forward(Gate::kFused);
  }
  b.rope(Pairs::kHalves);
  b.head();
}

void qwen35(Loader& file, Spec& spec) {
  Builder b(file, spec);
  const int interval = file.count("full_attention_interval", INT_MAX, 4);
  while (Layer* l = b.next_layer()) {
    l->attn_norm = b.norm("attn_norm");
    if (file.flag("attention.recurrent_layers", (b.index() + 1) % interval != 0, b.index())) {
      b.recurrence();
    } else {
      l->gated = true;
      const Attention& a = b.attention();
      if (a.value_size != a.key_size) file.invalid("its keys and values differ in size");
      b.query_key_norms();
    }
    l->ffn_norm = b.norm("post_attention_norm");
    dense_or_experts(b, file);
    if (!l->experts.router) continue;
    l->ffn = b.network("_shexp", file.cols_of(b.name("ffn_down_shexp.weight"), kMaxWidth));
    l->ffn_switch = b.linear("ffn_gate_inp_shexp", 1, spec.width);
  }
  b.rope(Pairs::kHalves);
  b.head();
}

void gpt_oss(Loader& file, Spec& spec) {
  Builder b(file, spec);
  spec.activation = {Curve::kClampedSilu, 7};
  while (Layer* l = b.next_layer()) {
    l->attn_norm = b.norm("attn_norm");
    b.slide(2, 128);
    Attention& a = b.attention();
    a.sinks = file.vector(b.name("attn_sinks.weight"), a.heads);
    l->ffn_norm = b.norm("post_attention_norm");
    b.experts();
  }
  b.rope(Pairs::kHalves, {.yarn_truncate = false});
  b.head();
}

void gemma_block(Builder& b, Layer& l) {
  l.attn_norm = b.norm("attn_norm");
  l.attn_post_norm = b.norm("post_attention_norm");
  l.ffn_norm = b.norm("ffn_norm");
  l.ffn_post_norm = b.norm("post_ffw_norm");
  b.feed_forward();
}

void gemma_ends(Builder& b, const Loader& file, Spec& spec, double default_cap) {
  spec.embedding_curve = times(std::sqrt(spec.width));
  spec.logit_curve = limited(Curve::kCap, file.number("final_logit_softcapping", default_cap));
  b.gelu();
  b.head();
}

template <int kVersion>
void gemma(Loader& file, Spec& spec) {
  Builder b(file, spec);
  // The 27B models have another scale, which their files do not state.
  const bool largest =
      spec.layers.size() == (kVersion == 2 ? 46 : 62) && file.number("attention.scale", 0) == 0;
  while (Layer* l = b.next_layer()) {
    gemma_block(b, *l);
    kVersion == 2 ? b.slide(2, 4096) : b.slide(6, 0);
    Attention& a = b.attention();
    if (largest) a.scale = static_cast<float>(std::sqrt(static_cast<double>(a.heads) / spec.width));
    if (kVersion == 2) a.cap = static_cast<float>(file.number("attn_logit_softcapping", 50));
    if (kVersion == 3) b.query_key_norms();
  }
  b.rope(Pairs::kHalves, {.sliding_apart = kVersion == 3});
  gemma_ends(b, file, spec, kVersion == 2 ? 30 : 0);
  // Ollama's Gemma 3 1B states Gemma 2's cap, which the published model does not have.
  if (file.has_key("rope.global.freq_base") && file.number("final_logit_softcapping", 0) == 30)
    spec.logit_curve.reset();
}

// The layers from `owners` on read the cache of the last one before them of their own kind.
void gemma4_attention(Builder& b, Loader& file, Spec& spec, int owners) {
  Layer& l = spec.layers[b.index()];
  b.slide(6, 0);
  Attention& a = b.heads(l.attention.slides ? "_swa" : "");
  if (file.number("attention.scale", 0) == 0) a.scale = 1;
  l.wq = b.linear("attn_q", a.heads * a.key_size, spec.width);
  l.wo = b.linear("attn_output", spec.width, a.heads * a.value_size);
  if (b.index() < owners) {
    l.wk = b.linear("attn_k", a.kv_heads * a.key_size, spec.width);
    if (b.has("attn_v") || a.value_size != a.key_size)
      l.wv = b.linear("attn_v", a.kv_heads * a.value_size, spec.width);
    l.v_norm = b.uniform_norm(a.value_size);
  } else {
    for (const char* unused : {"attn_k.", "attn_v.", "attn_k_norm."}) file.skip(b.name(unused));
    for (a.layer = owners - 1; a.layer > 0 && spec.layers[a.layer].attention.slides != a.slides;) --a.layer;
    const Attention& owner = spec.layers[a.layer].attention;
    if (owner.slides != a.slides || owner.kv_heads != a.kv_heads)
      file.invalid(text("layer ", b.index(), " has no earlier layer whose keys it could share"));
  }
  b.query_key_norms();
}

void gemma4_experts(Builder& b, Loader& file, Layer& l, int width) {
  b.experts();
  l.dense_norm = b.norm("post_ffw_norm_1");
  l.experts.input_norm = b.norm("pre_ffw_norm_2");
  l.experts.output_norm = b.norm("post_ffw_norm_2");
  l.experts.router_norm = b.uniform_norm(width);
  l.experts.router_norm.weight = file.vector(b.name("ffn_gate_inp.scale"), width);
  for (float& weight : l.experts.router_norm.weight) weight /= std::sqrt(static_cast<float>(width));
}

// The file's formula divides the projection by sqrt(width) before its norm, and the sum by sqrt(2).
void gemma4_inputs(Builder& b, Loader& file, Spec& spec, int size) {
  LayerInputs& inputs = spec.layer_inputs;
  const int all = size * static_cast<int>(spec.layers.size());
  inputs.table = file.matrix("per_layer_token_embd.weight", spec.vocab_size, all);
  inputs.scale = static_cast<float>(std::sqrt(size / 2.0));
  inputs.projection = b.linear("per_layer_model_proj", all, spec.width);
  inputs.norm = b.norm("per_layer_proj_norm", size);
  inputs.norm.epsilon *= static_cast<float>(spec.width);
  for (float& weight : inputs.norm.weight) weight /= std::numbers::sqrt2_v<float>;
}

void gemma4(Loader& file, Spec& spec) {
  Builder b(file, spec);
  const auto layers = static_cast<int>(spec.layers.size());
  const int owners = layers - file.count_or_none("attention.shared_kv_layers", layers - 1);
  const int inputs = file.count_or_none("embedding_length_per_layer_input", 2 * kMaxHeadSize);
  while (Layer* l = b.next_layer()) {
    gemma_block(b, *l);
    gemma4_attention(b, file, spec, owners);
    if (b.has("ffn_gate_inp")) gemma4_experts(b, file, *l, spec.width);
    if (inputs > 0) {
      l->input_gate = b.linear("inp_gate", inputs, spec.width);
      l->input_down = b.linear("proj", spec.width, inputs);
      l->input_norm = b.norm("post_norm");
    }
    if (b.has("layer_output_scale"))
      l->output_curve = times(file.vector(b.name("layer_output_scale.weight"), 1)[0]);
  }
  file.skip_keys({"attention.key_length", "attention.value_length"});  // if all layers are of one kind
  if (inputs > 0) gemma4_inputs(b, file, spec, inputs);
  b.rope(Pairs::kHalves, {.sliding_apart = true});
  gemma_ends(b, file, spec, 30);
}

void falcon(Loader& file, Spec& spec) {
  Builder b(file, spec, Norms::kLayer);
  while (Layer* l = b.next_layer()) {
    l->parallel = true;
    l->ffn_norm = b.norm("attn_norm");
    l->attn_norm = b.has("attn_norm_2") ? b.norm("attn_norm_2") : l->ffn_norm;
    b.attention();
    b.feed_forward(Gate::kNone);
  }
  b.rope(Pairs::kHalves);
  b.gelu(/*exact=*/true);
  b.head();
}

// GPT-2's block, with ALiBi unless `max_bias` is 0.
void classic(Builder& b, const Loader& file, double max_bias) {
  while (Layer* l = b.next_layer()) {
    l->attn_norm = b.norm("attn_norm");
    b.attention();
    b.alibi(max_bias);
    l->qkv_curve = limited(Curve::kClamp, file.number("attention.clamp_kqv", 0));
    l->ffn_norm = b.norm("ffn_norm");
    b.feed_forward(Gate::kNone);
  }
  b.head();
}

void gpt2(Loader& file, Spec& spec) {
  Builder b(file, spec, Norms::kLayer);
  b.learned_positions();
  b.gelu();
  classic(b, file, 0);
}

void mpt(Loader& file, Spec& spec) {
  Builder b(file, spec, Norms::kLayer);
  if (b.has("position_embd")) b.learned_positions();
  b.gelu(/*exact=*/true);
  classic(b, file, file.number("attention.max_alibi_bias", 0));
}

void bloom(Loader& file, Spec& spec) {
  Builder b(file, spec, Norms::kLayer);
  spec.embedding_norm = b.norm("token_embd_norm");
  b.gelu();
  classic(b, file, 8);
}

void bert(Loader& file, Spec& spec) {
  Builder b(file, spec, Norms::kLayer);
  b.learned_positions();
  if (b.has("token_types"))
    spec.segments = file.matrix("token_types.weight", file.rows_of("token_types.weight"), spec.width);
  spec.embedding_norm = b.norm("token_embd_norm");
  while (Layer* l = b.next_layer()) {
    b.attention().causal = file.flag("attention.causal", false);
    l->attn_sum_norm = b.norm("attn_output_norm");
    b.feed_forward(Gate::kNone);
    l->ffn_sum_norm = b.norm("layer_output_norm");
  }
  b.gelu(/*exact=*/true);
  b.ranking_head();
  if (b.has("cls") != b.has("cls.output")) {
    file.unsupported(
        "is a reranker without its pooler, which llama.cpp's converter drops, so its scores would be "
        "wrong. Open the model's checkpoint instead, by its folder or its name on the Hugging Face Hub");
  }
  if (spec.pooler && spec.segments == nullptr)
    file.unsupported("has DistilBERT's classifier, whose ReLU llamacore does not run");
}

constexpr auto kFamilies = std::to_array<Family>({
    {"bert", bert},
    {"bloom", bloom},
    {"falcon", falcon},
    {"gemma2", gemma<2>},
    {"gemma3", gemma<3>},
    {"gemma4", gemma4},
    {"gpt-oss", gpt_oss},
    {"gpt2", gpt2},
    {"llama", llama<Pairs::kNeighbours, false>},
    {"mpt", mpt},
    {"phi3", phi3},
    {"qwen2", llama<Pairs::kHalves, false>},
    {"qwen3", llama<Pairs::kHalves, true>},
    {"qwen35", qwen35},
    {"qwen35moe", qwen35},
    {"qwen3moe", llama<Pairs::kHalves, true>},
});

}  // namespace

std::span<const Family> families() { return kFamilies; }

}  // namespace llamacore
