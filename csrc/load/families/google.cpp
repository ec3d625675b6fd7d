#include <numbers>

#include "load/families/families.h"
#include "model/blocks/layer_inputs.h"

namespace llamacore::families {
namespace {

void gemma_start(Builder& b) {
  b.embedding.scale = times(std::sqrt(b.spec.width));
  b.gelu();
}

// Gemma 2 and 3. Their 27B models scale the scores by the width, which their files do not state.
AttentionBlock& gemma_layer(Builder& b, bool slides, int layers_of_27b) {
  AttentionBlock& block = b.attention(b.norm("attn_norm"), slides);
  block.post_norm = b.norm("post_attention_norm");
  if (b.spec.layers == layers_of_27b && b.file.number("attention.scale", 0) == 0)
    block.attention.scale =
        static_cast<float>(std::sqrt(static_cast<double>(block.attention.heads) / b.spec.width));
  b.feed_forward(b.norm("ffn_norm")).post_norm = b.norm("post_ffw_norm");
  return block;
}

// Fused or not, they may lack the values, which are then the keys. A layer that owns no cache needs neither.
void gemma4_projections(Builder& b, AttentionBlock& block, bool owns_cache) {
  const Attention& a = block.attention;
  const int q = a.heads * a.key_size, k = a.kv_heads * a.key_size, v = a.kv_heads * a.value_size;
  const std::string qkv = b.name("attn_qkv.weight");
  const bool fused = b.file.has(qkv);
  const bool has_values = v != k || (fused ? b.file.rows_of(qkv) != q + k : b.has("attn_v"));
  const auto part = [&](const char* tensor, int first, int rows) {
    if (!fused) return b.linear(tensor, rows, b.spec.width);
    return Linear{b.file.part(qkv, q + k + (has_values ? v : 0), b.spec.width, first, rows), {}};
  };
  block.wq = part("attn_q", 0, q);
  if (owns_cache) block.wk = part("attn_k", q, k);
  if (owns_cache && has_values) block.wv = part("attn_v", q + k, v);
  block.wo = b.linear("attn_output", b.spec.width, a.heads * a.value_size);
}

// The layers from `owners` on read the cache of the last one before them of their own kind.
void gemma4_attention(Builder& b, int owners) {
  const bool slides = b.slides(6);
  AttentionBlock& block = b.heads(b.norm("attn_norm"), slides, slides ? "_swa" : "");
  Attention& a = block.attention;
  if (b.file.number("attention.scale", 0) == 0) a.scale = 1;
  gemma4_projections(b, block, b.layer < owners);
  if (b.layer < owners) {
    block.v_norm = b.uniform_norm(a.value_size);
  } else {
    for (const char* unused : {"attn_k.", "attn_v.", "attn_k_norm."}) b.file.skip(b.name(unused));
    int layer = owners - 1;
    while (layer > 0 && b.attention_blocks[layer]->slides() != slides) --layer;
    const Attention& shared = b.attention_blocks[layer]->attention;
    if (shared.slides != slides || shared.kv_heads != a.kv_heads)
      b.file.invalid(text("layer ", b.layer, " has no earlier layer whose keys it could share"));
    a.owner = shared.owner;
  }
  b.query_key_norms(block);
  block.post_norm = b.norm("post_attention_norm");
}

Block& gemma4_feed_forward(Builder& b) {
  if (!b.has("ffn_gate_inp")) return b.feed_forward(b.norm("ffn_norm"));
  ExpertsBlock& block = b.experts(b.norm("ffn_norm"));
  block.shared = b.network("", b.file.count("feed_forward_length", kMaxWidth, {}, b.layer));
  block.shared_norm = b.norm("post_ffw_norm_1");
  block.routed_input_norm = b.norm("pre_ffw_norm_2");
  block.routed_norm = b.norm("post_ffw_norm_2");
  block.router_norm = b.uniform_norm(b.spec.width);
  block.router_norm.weight = b.file.vector(b.name("ffn_gate_inp.scale"), b.spec.width);
  for (float& weight : block.router_norm.weight) weight /= std::sqrt(static_cast<float>(b.spec.width));
  return block;
}

// The file's formula divides the projection by sqrt(width) before its norm, and the sum by sqrt(2).
void gemma4_layer_embedding(Builder& b, int size) {
  auto& block = b.add<LayerEmbeddingBlock>();
  block.table = b.file.table("per_layer_token_embd.weight", size * b.spec.layers, b.spec.vocab_size);
  block.table_scale = static_cast<float>(std::sqrt(size / 2.0));
  block.projection = b.linear("per_layer_model_proj", block.table->cols, b.spec.width);
  block.norm = b.norm("per_layer_proj_norm", size);
  block.norm.epsilon *= static_cast<float>(b.spec.width);
  for (float& weight : block.norm.weight) weight /= std::numbers::sqrt2_v<float>;
}

}  // namespace

void gemma2(Builder& b) {
  gemma_start(b);
  const auto cap = static_cast<float>(b.file.number("attn_logit_softcapping", 50));
  while (b.next_layer()) gemma_layer(b, b.slides(2, 4096), 46).attention.cap = cap;
  b.rope();
  b.head().logit_cap = b.limit(Activation::kCap, "final_logit_softcapping", 30);
}

void gemma3(Builder& b) {
  gemma_start(b);
  while (b.next_layer()) b.query_key_norms(gemma_layer(b, b.slides(6), 62));
  b.rope({.sliding_apart = true});
  std::optional<Activation>& cap = b.head().logit_cap = b.limit(Activation::kCap, "final_logit_softcapping");
  // Ollama's Gemma 3 1B states Gemma 2's cap, which the published model does not have.
  if (b.file.has_key("rope.global.freq_base") && cap && cap->c == 30) cap.reset();
}

void gemma_embedding(Builder& b) {
  b.spec.causal = b.file.flag("attention.causal", false);
  gemma_start(b);
  while (b.next_layer()) b.query_key_norms(gemma_layer(b, b.slides(6), 0));
  b.rope({.sliding_apart = true});
  b.symmetric_windows();
  HeadBlock& head = b.head(/*logits=*/false);
  head.pre_norm = b.norm("output_norm");
  b.file.skip_keys({"dense_"});  // the shapes of the next two
  if (!b.has("dense_2")) return;
  head.dense_up = b.linear("dense_2", b.file.rows_of("dense_2.weight"), b.spec.width);
  head.dense_down = b.linear("dense_3", b.spec.width, head.dense_up.rows());
}

void gemma4(Builder& b) {
  if (b.drafting) b.file.unsupported("has a draft head that is not Gemma 4's assistant");
  gemma_start(b);
  const int owners = b.spec.layers - b.file.count_or_none("attention.shared_kv_layers", b.spec.layers - 1);
  const int inputs = b.file.count_or_none("embedding_length_per_layer_input", 2 * kMaxHeadSize);
  if (inputs > 0) gemma4_layer_embedding(b, inputs);
  while (b.next_layer()) {
    gemma4_attention(b, owners);
    gemma4_feed_forward(b).post_norm = b.norm("post_ffw_norm");
    if (inputs > 0) {
      auto& block = b.add<LayerInputBlock>();
      block.gate = b.linear("inp_gate", inputs, b.spec.width);
      block.down = b.linear("proj", b.spec.width, inputs);
      block.activation = b.activation, block.post_norm = b.norm("post_norm");
    }
    if (b.has("layer_output_scale"))
      b.spec.blocks.back()->scale = times(b.file.vector(b.name("layer_output_scale.weight"), 1)[0]);
  }
  b.file.skip_keys({"attention.key_length", "attention.value_length"});  // if all layers are of one kind
  b.rope({.sliding_apart = true});
  b.head().logit_cap = b.limit(Activation::kCap, "final_logit_softcapping", 30);
}

void bert(Builder& b) {
  b.spec.causal = b.file.flag("attention.causal", false);
  b.learned_positions();
  if (b.has("token_types")) b.embedding.segments = b.file.table("token_types.weight", b.spec.width);
  b.embedding.sum_norm = b.norm("token_embd_norm");
  b.gelu(/*exact=*/true);
  while (b.next_layer()) {
    b.attention({}).sum_norm = b.norm("attn_output_norm");
    b.feed_forward({}, FfnGate::kNone).sum_norm = b.norm("layer_output_norm");
  }
  b.head(/*logits=*/false);
  if (b.has("cls") != b.has("cls.output")) {
    b.file.unsupported(
        "is a reranker without its pooler, which llama.cpp's converter drops, so its scores would be "
        "wrong. Open the model's checkpoint instead, by its folder or its name on the Hugging Face Hub");
  }
  if (b.has("cls") && !b.has("token_types"))
    b.file.unsupported("has DistilBERT's classifier, whose ReLU llamacore does not run");
}

}  // namespace llamacore::families
