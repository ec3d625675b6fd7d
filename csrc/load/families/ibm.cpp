#include "load/families/families.h"
#include "load/families/recurrent.h"

namespace llamacore::families {
namespace {

// Granite multiplies each block's result by `residual_scale`. The stream is read only through RMS norms, so
// it may as well be larger by that factor's inverse from the start, which costs no work in the layers.
void granite_end(Builder& b) {
  const auto scale = [&](const char* key) {
    const double stated = b.file.number(key, 0);
    return stated != 0 ? stated : 1;
  };
  const bool rotates = b.file.flag("rope.scaling.finetuned", true);
  for (AttentionBlock* block : b.attention_blocks) block->rotates = rotates;
  b.rope({.pairs = Pairs::kNeighbours});
  b.head().logit_scale = times(1 / scale("logit_scale"));
  const double residual = b.spec.stream_scale = scale("residual_scale");
  b.embedding.scale = times(scale("embedding_scale") / residual);
  for (const auto& block : b.spec.blocks) block->pre_norm.epsilon /= static_cast<float>(residual * residual);
}

}  // namespace

void granite(Builder& b) {
  while (b.next_layer()) {
    if (b.file.flag("attention.head_count_kv", true, b.layer)) {
      b.attention(b.norm("attn_norm"));
    } else {
      mamba(b);
    }
    b.shared_expert(b.dense_or_experts(b.norm("ffn_norm")));
  }
  // Granite 4 has the keys of both kinds of layer, even if all are of one.
  b.file.skip_keys(
      {"attention.head_count", "attention.key_length", "attention.value_length", "attention.scale", "ssm."});
  granite_end(b);
}

}  // namespace llamacore::families
