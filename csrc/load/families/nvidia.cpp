#include "load/families/families.h"
#include "load/families/recurrent.h"

namespace llamacore::families {
namespace {

void nemotron_network(Builder& b, Norm norm) {
  if (!b.has("ffn_gate_inp")) {
    // llama.cpp's converter may state a width of 0 for a dense layer.
    auto& block = b.add<FeedForwardBlock>(std::move(norm));
    block.ffn = b.network("", b.file.cols_of(b.name("ffn_down.weight"), kMaxWidth), /*gated=*/false);
    block.activation = b.activation;
    return;
  }
  const int latent = b.file.count_or_none("moe_latent_size", kMaxWidth);
  ExpertsBlock& block = b.experts(std::move(norm), /*gated=*/false, latent);
  b.routing(block, /*sigmoid=*/true, /*normalized=*/false);
  b.shared_expert(block);
  if (latent == 0) return;
  block.latent_down = b.linear("ffn_latent_down", latent, b.spec.width);
  block.latent_up = b.linear("ffn_latent_up", b.spec.width, latent);
}

}  // namespace

// A layer is a single block. Only a draft head has two.
void nemotron_h(Builder& b) {
  b.activation.kind = Activation::kReluSquared;
  while (b.next_layer()) {
    if (b.has("ssm_in")) {
      mamba(b);
    } else if (b.has("attn_output")) {
      b.attention(b.norm("attn_norm")).rotates = false;
      if (b.drafting) nemotron_network(b, b.norm("post_attention_norm"));
    } else {
      nemotron_network(b, b.norm("attn_norm"));
    }
  }
  // A model may lack a kind of layer, and still have its keys.
  b.file.skip_keys({"attention.head_count", "attention.key_length", "attention.value_length", "ssm.",
                    "expert_", "moe_latent_size"});
  b.rope();
  b.head();
}

}  // namespace llamacore::families
