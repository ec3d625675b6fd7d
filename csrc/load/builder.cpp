#include "load/builder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace llamacore {

namespace {

constexpr int kMaxLayers = 512;
constexpr int kMaxExperts = 1024;

// Some files have it under the key of the other kind of norm.
float epsilon_of(const Loader& file, Norms norms) {
  const char *own = "attention.layer_norm_rms_epsilon", *other = "attention.layer_norm_epsilon";
  if (norms == Norms::kLayer) std::swap(own, other);
  return static_cast<float>(file.number(file.has_key(own) ? own : other));
}

}  // namespace

Builder::Builder(Loader& loader, Spec& model, Norms norms, bool draft_head)
    : file(loader),
      spec(model),
      drafting(draft_head),
      embedding(add<EmbeddingBlock>()),
      norms_(norms),
      epsilon_(epsilon_of(loader, norms)) {
  spec.width = file.count("embedding_length", kMaxWidth);
  spec.context_length = file.count("context_length", INT_MAX);
  spec.causal = file.flag("attention.causal", true);
  embedding.tokens = file.table("token_embd.weight", spec.width);
  spec.vocab_size = embedding.tokens->rows;

  // The last layers may be a draft head for speculation, which no result depends on.
  const int all = file.count("block_count", kMaxLayers);
  spec.layers = all - file.count_or_none("nextn_predict_layers", drafting ? all : all - 1);
  if (drafting) layer = spec.layers - 1, spec.layers = all;
  for (int i = spec.layers; i < all; ++i) file.skip(text("blk.", i, "."));
}

std::string Builder::name(const std::string& tensor) const {
  return layer >= 0 && layer < spec.layers ? text("blk.", layer, ".", tensor) : tensor;
}

Norm Builder::norm(const std::string& tensor, int size) {
  if (size == 0) size = spec.width;
  Norm out{file.vector(name(tensor) + ".weight", size), epsilon_, norms_ == Norms::kLayer, {}};
  if (file.has(name(tensor) + ".bias")) out.bias = file.vector(name(tensor) + ".bias", size);
  return out;
}

FeedForward Builder::network(const std::string& suffix, int hidden, bool gated) {
  if (!gated)
    return {
        linear("ffn_up" + suffix, hidden, spec.width), {}, linear("ffn_down" + suffix, spec.width, hidden)};
  return {linear("ffn_gate" + suffix, hidden, spec.width), linear("ffn_up" + suffix, hidden, spec.width),
          linear("ffn_down" + suffix, spec.width, hidden)};
}

std::optional<Activation> Builder::limit(Activation::Kind kind, const std::string& key,
                                         double otherwise) const {
  const auto c = static_cast<float>(file.number(key, otherwise));
  return c > 0 ? std::optional(Activation{kind, c}) : std::nullopt;
}

void Builder::learned_positions() {
  embedding.positions = file.table("position_embd.weight", spec.width);
  spec.max_positions = embedding.positions->rows;
  spec.context_length = std::min(spec.context_length, spec.max_positions);
}

// `convert` writes `gelu_exact` only if it is true. Its files differ from llama.cpp's by having `vocab_size`.
void Builder::gelu(bool exact) {
  exact = file.flag("gelu_exact", exact && !file.has_key("vocab_size"));
  activation.kind = exact ? Activation::kExactGelu : Activation::kGelu;
}

bool Builder::slides(int period, int default_window, bool first_is_full) {
  const char* pattern = "attention.sliding_window_pattern";
  file.skip_keys({pattern});
  if (!file.flag("attention.sliding_window", default_window > 0)) return false;
  spec.sliding_window = file.count("attention.sliding_window", INT_MAX, default_window);
  if (file.is_array(pattern)) return file.flag(pattern, false, layer);
  if (file.has_key(pattern)) period = file.count_or_none(pattern, INT_MAX);
  return period == 0 || (first_is_full ? layer : layer + 1) % period != 0;
}

AttentionBlock& Builder::heads(Norm pre_norm, bool slides, const std::string& suffix) {
  AttentionBlock& block = *attention_blocks.emplace_back(&add<AttentionBlock>(std::move(pre_norm)));
  Attention& a = block.attention;
  a.heads = file.count("attention.head_count", kMaxHeads, {}, layer);
  a.kv_heads = file.count("attention.head_count_kv", a.heads, a.heads, layer);
  a.key_size = file.count("attention.key_length" + suffix, kMaxHeadSize, spec.width / a.heads);
  a.value_size = file.count("attention.value_length" + suffix, kMaxHeadSize, spec.width / a.heads);
  if (a.heads % a.kv_heads != 0)
    file.invalid(text(a.heads, " heads cannot share ", a.kv_heads, " key heads"));
  const double scale = file.number("attention.scale", 0);
  a.scale = static_cast<float>(scale != 0 ? scale : 1 / std::sqrt(a.key_size));
  a.owner = block.index, a.slides = slides, a.causal = spec.causal;
  return block;
}

AttentionBlock& Builder::attention(Norm pre_norm, bool slides, bool gated) {
  AttentionBlock& block = heads(std::move(pre_norm), slides);
  const Attention& a = block.attention;
  const int q = a.heads * a.key_size * (gated ? 2 : 1), k = a.kv_heads * a.key_size,
            v = a.kv_heads * a.value_size;
  if (has("attn_qkv")) {
    const std::vector<Linear> parts = file.linears(name("attn_qkv"), {q, k, v}, spec.width);
    block.wq = parts[0], block.wk = parts[1], block.wv = parts[2];
  } else {
    block.wq = linear("attn_q", q, spec.width);
    block.wk = linear("attn_k", k, spec.width);
    block.wv = linear("attn_v", v, spec.width);
  }
  block.gated = gated;
  block.wo = linear("attn_output", spec.width, a.heads * a.value_size);
  return block;
}

void Builder::query_key_norms(AttentionBlock& block) {
  block.attention.q_norm = norm("attn_q_norm", block.attention.key_size);
  if (block.wk) block.attention.k_norm = norm("attn_k_norm", block.attention.key_size);
}

FeedForwardBlock& Builder::feed_forward(Norm pre_norm, FfnGate gate) {
  auto& block = add<FeedForwardBlock>(std::move(pre_norm));
  block.activation = activation;
  const int hidden = file.count("feed_forward_length", kMaxWidth, {}, layer);
  if (gate == FfnGate::kFused) {
    const std::vector<Linear> parts = file.linears(name("ffn_up"), {hidden, hidden}, spec.width);
    block.ffn = {parts[0], parts[1], linear("ffn_down", spec.width, hidden)};
  } else {
    block.ffn = network("", hidden, gate == FfnGate::kApart);
  }
  return block;
}

ExpertsBlock& Builder::experts(Norm pre_norm, bool gated, int width) {
  if (width == 0) width = spec.width;
  auto& block = add<ExpertsBlock>(std::move(pre_norm));
  const int count = file.count("expert_count", kMaxExperts);
  const int hidden = file.cols_of(name("ffn_down_exps.weight"), kMaxWidth);
  block.activation = activation;
  block.experts.used = file.count("expert_used_count", count);
  block.router = linear("ffn_gate_inp", count, spec.width);
  const auto stack = [&](const char* tensor, std::initializer_list<int> rows, int cols) {
    return file.linears(name(tensor), rows, cols, count);
  };
  const bool fused = gated && has("ffn_gate_up_exps");
  const auto gates = fused ? stack("ffn_gate_up_exps", {hidden, hidden}, width)
                           : stack(gated ? "ffn_gate_exps" : "ffn_up_exps", {hidden}, width);
  const auto ups = fused ? gates : gated ? stack("ffn_up_exps", {hidden}, width) : std::vector<Linear>(count);
  const auto downs = stack("ffn_down_exps", {width}, hidden);
  for (size_t e = 0; e < downs.size(); ++e)
    block.experts.each.push_back({gates[fused ? 2 * e : e], ups[fused ? 2 * e + 1 : e], downs[e]});
  if (file.has(name("ffn_down_exps.scale")))
    block.experts.scales = file.vector(name("ffn_down_exps.scale"), count);
  return block;
}

void Builder::routing(ExpertsBlock& block, bool sigmoid, bool normalized) {
  Experts& experts = block.experts;
  Router& router = experts.router;
  const auto count = static_cast<int>(experts.each.size());
  const int function = file.count_or_none("expert_gating_func", INT_MAX);
  if (function > 2)
    file.unsupported(text("has the expert_gating_func ", function, ", which llamacore does not run"));
  router.sigmoid = function == 0 ? sigmoid : function == 2;
  router.normalized = file.flag("expert_weights_norm", normalized);
  if (file.has(name("exp_probs_b.bias"))) router.bias = file.vector(name("exp_probs_b.bias"), count);

  router.groups = std::max(1, file.count_or_none("expert_group_count", count));
  const int used_groups = file.count_or_none("expert_group_used_count", router.groups),
            size = count / router.groups;
  router.used_groups = used_groups != 0 ? used_groups : router.groups;
  if (count % router.groups != 0 || experts.used > router.used_groups * size ||
      (router.used_groups < router.groups && size < router.group_best))
    file.invalid(text(count, " experts do not form ", router.groups, " groups that ", experts.used,
                      " can be picked from"));

  const auto scale = static_cast<float>(file.number("expert_weights_scale", 0));
  if (scale == 0 || scale == 1) return;
  experts.scales.resize(count, 1);
  for (float& each : experts.scales) each *= scale;
}

Block& Builder::dense_or_experts(Norm pre_norm) {
  if (file.flag("expert_count", false)) return experts(std::move(pre_norm));
  return feed_forward(std::move(pre_norm));
}

void Builder::shared_expert(Block& block) {
  auto* routed = dynamic_cast<ExpertsBlock*>(&block);
  if (routed == nullptr || !has("ffn_down_shexp")) return;
  const bool gated = static_cast<bool>(routed->experts.each[0].up);
  routed->shared = network("_shexp", file.cols_of(name("ffn_down_shexp.weight"), kMaxWidth), gated);
}

HeadBlock& Builder::head(bool logits, const std::string& final_norm) {
  auto& block = add<HeadBlock>(logits && !final_norm.empty() ? norm(final_norm) : Norm());
  if (logits)
    block.logits =
        has("output") ? linear("output", spec.vocab_size, spec.width) : Linear{embedding.tokens, {}};
  if (has("cls.output")) {
    if (has("cls")) block.pooler = linear("cls", file.rows_of("cls.weight"), spec.width);
    block.classifier = linear("cls.output", file.rows_of("cls.output.weight"),
                              block.pooler ? block.pooler.rows() : spec.width);
  }
  spec.output_widths = {block.logits.rows(), spec.width, block.classifier.rows()};
  return block;
}

// An encoder has its whole text in one pass, so these layers need no page table of their own.
void Builder::symmetric_windows() {
  if (spec.causal) file.unsupported("is an encoder with causal attention, which llamacore does not run");
  if (spec.sliding_window == 1) file.invalid("its sliding window is 1");
  for (AttentionBlock* block : attention_blocks) {
    if (std::exchange(block->attention.slides, false)) block->attention.reach = spec.sliding_window / 2;
  }
  spec.sliding_window = 0;
}

}  // namespace llamacore
