#include "load/families/families.h"
#include "load/families/recurrent.h"
#include "model/blocks/short_convolution.h"

namespace llamacore::families {
namespace {

void short_convolution(Builder& b) {
  auto& block = b.add<ShortConvolutionBlock>(b.norm("attn_norm"));
  const int width = b.spec.width;
  const std::vector<Linear> in = b.file.linears(b.name("shortconv.in_proj"), {width, width, width}, width);
  block.in_gate = in[0], block.out_gate = in[1], block.in = in[2];
  block.convolution.silu = false;
  block.convolution.taps = b.file.count("shortconv.l_cache", Convolution::kMostTaps);
  if (block.convolution.taps == 1) b.file.invalid("its convolutions have only one tap");
  read_convolution(b, block.convolution, "shortconv.conv", width, /*biased=*/true);
  block.out = b.linear("shortconv.out_proj", width, width);
}

}  // namespace

void lfm2(Builder& b) {
  const int dense = b.file.count_or_none("leading_dense_block_count", INT_MAX);
  while (b.next_layer()) {
    if (b.file.flag("attention.head_count_kv", true, b.layer)) {
      b.query_key_norms(b.attention(b.norm("attn_norm")));
    } else {
      short_convolution(b);
    }
    if (b.layer < dense || !b.file.flag("expert_count", false)) {
      b.feed_forward(b.norm("ffn_norm"));
    } else {
      b.routing(b.experts(b.norm("ffn_norm")), /*sigmoid=*/true, /*normalized=*/true);
    }
  }
  // if all layers are of one kind
  b.file.skip_keys({"attention.head_count", "attention.key_length", "attention.value_length", "shortconv."});
  b.rope();
  b.head(/*logits=*/true, "token_embd_norm");
}

}  // namespace llamacore::families
