// Draft heads. One can only propose tokens that the model then verifies, so unlike a model's, its keys and
// tensors need not all be used.
#include <algorithm>

#include "base/error.h"
#include "load/families/families.h"
#include "load/load.h"
#include "model/blocks/draft.h"

namespace llamacore {
namespace {

void start_with_embedding_of(Builder& b, const Spec& model) {
  const auto& own = static_cast<const EmbeddingBlock&>(*model.blocks.front());
  b.embedding.tokens = own.tokens, b.embedding.scale = own.scale;
}

// Takes the place of the model's kind of head, which a builder has added last.
DraftOutputBlock& end_with_output(Builder& b) {
  const std::unique_ptr<Block> head = std::move(b.spec.blocks.back());
  b.spec.blocks.pop_back();
  auto& block = b.add<DraftOutputBlock>(std::move(head->pre_norm));
  block.logits = static_cast<HeadBlock&>(*head).logits.weight;
  return block;
}

// One more layer of the model's family. Of several, the first drafts every token.
void next_token_layer(Builder& b, const Spec& model, families::Build& build) {
  const int width = model.width, vocab_size = model.vocab_size;
  if (b.layer + 1 != model.layers || b.spec.width != width)
    b.file.unsupported("has a draft head for a model of another size");
  b.spec.layers = model.layers + 1;
  const std::string prefix = text("blk.", model.layers, ".nextn.");
  const auto has = [&](const char* name) { return b.file.has(prefix + name + ".weight"); };
  const auto norm = [&](const char* name, int streams = 1) {
    Norm out = b.uniform_norm(0);
    out.weight = b.file.vector(prefix + name + ".weight", streams * width), out.groups = streams;
    return out;
  };

  start_with_embedding_of(b, model);
  if (has("embed_tokens"))
    b.embedding.tokens = b.file.table(prefix + "embed_tokens.weight", width, vocab_size);
  auto& input = b.add<DraftInputBlock>();
  input.embedding_norm = norm("enorm"), input.state_norm = norm("hnorm", model.streams);
  input.streams = model.streams;
  input.projection = b.file.linear(prefix + "eh_proj", width, 2 * width);
  build(b);
  if (b.spec.streams != model.streams) b.file.unsupported("has a draft head for a model of another size");

  DraftOutputBlock& output = end_with_output(b);
  output.has_streams = model.streams > 1;
  if (has("shared_head_norm")) output.pre_norm = norm("shared_head_norm");
  output.logits = has("shared_head_head")
                      ? b.file.matrix(prefix + "shared_head_head.weight", vocab_size, width)
                      : static_cast<const HeadBlock&>(*model.blocks.back()).logits.weight;
}

// It reads the cache of the model's last layer of its own kind.
void assistant_attention(Builder& b, const Spec& model) {
  const bool slides = b.slides(6);
  AttentionBlock& block = b.heads(b.norm("attn_norm"), slides, slides ? "_swa" : "");
  Attention& a = block.attention;
  const auto alike = [&](const auto& each) {
    return each->kv_cache() != nullptr && each->slides() == slides;
  };
  const auto last = std::find_if(model.blocks.rbegin(), model.blocks.rend(), alike);
  const Attention* shared = last != model.blocks.rend() ? (*last)->kv_cache() : nullptr;
  if (shared == nullptr || shared->key_size != a.key_size || shared->value_size != a.value_size ||
      a.heads % shared->kv_heads != 0)
    b.file.unsupported("is an assistant whose heads do not fit the model's KV cache");
  a.owner = shared->owner, a.kv_heads = shared->kv_heads, a.scale = 1;
  block.wq = b.linear("attn_q", a.heads * a.key_size, b.spec.width);
  block.wo = b.linear("attn_output", b.spec.width, a.heads * a.value_size);
  b.query_key_norms(block);
  block.post_norm = b.norm("post_attention_norm");
}

// A narrow model of its own, between projections from the model's width and back.
void gemma4_assistant(Builder& b, const Spec& model) {
  if (b.layer != -1 || b.file.count("embedding_length_out", kMaxWidth) != model.width)
    b.file.unsupported("is the assistant of a model of another size");
  const Matrix* own_table = b.embedding.tokens;
  start_with_embedding_of(b, model);
  b.add<DraftInputBlock>().projection = b.linear("nextn.pre_projection", b.spec.width, 2 * model.width);
  b.gelu();
  while (b.next_layer()) {
    assistant_attention(b, model);
    Block& block = b.feed_forward(b.norm("ffn_norm"));
    block.post_norm = b.norm("post_ffw_norm");
    if (b.has("layer_output_scale"))
      block.scale = times(b.file.vector(b.name("layer_output_scale.weight"), 1)[0]);
  }
  b.rope({.sliding_apart = true});
  auto& output = b.add<DraftOutputBlock>(b.norm("output_norm"));
  output.logits =
      b.has("output") ? b.file.matrix("output.weight", model.vocab_size, b.spec.width) : own_table;
  output.projection = b.linear("nextn.post_projection", model.width, b.spec.width);
}

}  // namespace

std::unique_ptr<DraftSpec> read_draft_head(const Gguf& file, const Spec& model) {
  auto spec = std::make_unique<DraftSpec>();
  spec->architecture = file.string("general.architecture").value_or("");
  spec->reads_model_cache = model.architecture == "gemma4" && spec->architecture == "gemma4-assistant";
  Loader loader(file, spec->architecture, spec->matrices);
  if (!loader.flag("nextn_predict_layers", false)) loader.unsupported("has no draft head");
  if (spec->architecture != model.architecture && !spec->reads_model_cache)
    loader.unsupported(
        text("has a draft head for '", spec->architecture, "', not '", model.architecture, "'"));
  if (!model.causal || model.output_widths[kLogits] == 0)
    loader.unsupported("has a draft head, and the model does not generate");

  const families::Family& family =
      *std::ranges::find(families::kAll, model.architecture, &families::Family::name);
  Builder builder(loader, *spec, family.norms, /*draft_head=*/true);
  if (spec->vocab_size != model.vocab_size) loader.unsupported("has a draft head for another vocabulary");
  spec->reads_model_cache ? gemma4_assistant(builder, model)
                          : next_token_layer(builder, model, *family.build);
  if (std::ranges::any_of(spec->blocks, &Block::recurrent)) loader.unsupported("has a recurrent draft head");
  if (std::ranges::none_of(spec->blocks, &Block::kv_cache))
    loader.unsupported("has a draft head without attention");
  if (spec->max_positions != INT_MAX) loader.unsupported("has a draft head with learned positions");
  spec->output_widths = {model.vocab_size, model.state_width(), 0};
  return spec;
}

}  // namespace llamacore
