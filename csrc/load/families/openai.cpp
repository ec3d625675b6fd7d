#include <bit>

#include "load/families/families.h"

namespace llamacore::families {

void gpt2_layers(Builder& b, double max_bias) {
  while (b.next_layer()) {
    AttentionBlock& block = b.attention(b.norm("attn_norm"));
    block.clamp = b.limit(Activation::kClamp, "attention.clamp_kqv");
    const auto whole = static_cast<int>(std::bit_floor<unsigned>(block.attention.heads));
    for (int head = 0; head < block.attention.heads && max_bias > 0; ++head) {
      const double share = head < whole ? head + 1 : head - whole + 0.5;
      block.attention.slopes.push_back(static_cast<float>(std::exp2(-max_bias * share / whole)));
    }
    b.feed_forward(b.norm("ffn_norm"), FfnGate::kNone);
  }
  b.head();
}

void gpt2(Builder& b) {
  b.learned_positions();
  b.gelu();
  gpt2_layers(b, 0);
}

void gpt_oss(Builder& b) {
  b.activation = {Activation::kClampedSilu, 7};
  while (b.next_layer()) {
    Attention& a = b.attention(b.norm("attn_norm"), b.slides(2, 128)).attention;
    a.sinks = b.file.vector(b.name("attn_sinks.weight"), a.heads);
    b.experts(b.norm("post_attention_norm"));
  }
  b.rope({.yarn_truncate = false});
  b.head();
}

}  // namespace llamacore::families
