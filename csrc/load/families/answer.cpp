#include "load/families/families.h"

namespace llamacore::families {
namespace {

constexpr int kMeanPooling = 1, kFirstPooling = 2;  // as in the key `pooling_type`

// By transformers' name for it.
Activation::Kind activation_of(const Loader& file, const char* key) {
  const std::string_view name = file.string(key, "gelu");
  if (name == "gelu" || name == "geglu") return Activation::kExactGelu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGelu;
  if (name == "silu" || name == "swish" || name == "swiglu") return Activation::kSilu;
  file.unsupported(text("has the ", key, " '", name, "', which llamacore does not run"));
}

}  // namespace

void modern_bert(Builder& b) {
  b.spec.causal = b.file.flag("attention.causal", false);
  b.embedding.sum_norm = b.norm("token_embd_norm");
  b.activation.kind = activation_of(b.file, "hidden_activation");
  while (b.next_layer()) {
    b.attention(b.layer > 0 ? b.norm("attn_norm") : Norm(), b.slides(3, 0, /*first_is_full=*/true));
    b.feed_forward(b.norm("ffn_norm"), FfnGate::kFused);
  }
  b.rope({.sliding_apart = true});
  b.symmetric_windows();
  HeadBlock& head = b.head(/*logits=*/false);
  head.pre_norm = b.norm("output_norm");
  head.pools_mean = b.file.count("classifier.pooling_type", kFirstPooling, kMeanPooling) == kMeanPooling;
  head.pooler_activation = {activation_of(b.file, "classifier.activation"), 0};
  if (!head.classifier) return b.file.skip("cls.");  // a part of the head that predicts masked tokens
  head.pooler_norm = b.norm("cls.norm", head.pooler.rows());
}

}  // namespace llamacore::families
