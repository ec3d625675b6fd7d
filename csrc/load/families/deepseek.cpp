#include "load/families/families.h"
#include "load/float_matrix.h"
#include "model/blocks/latent_attention.h"

namespace llamacore::families {
namespace {

// The published models keep this one for the norms of their latents, whatever the others have.
constexpr float kLatentEpsilon = 1e-6F;

Norm latent_norm(Builder& b, const char* tensor, int size) {
  Norm norm = b.norm(tensor, size);
  norm.epsilon = kLatentEpsilon;
  return norm;
}

// Makes a matrix its own transpose, which the model holds in float32.
void transpose(Matrix& matrix) {
  std::vector<float> values(static_cast<size_t>(matrix.rows) * matrix.cols);
  Buffer scratch;
  dequantize(*matrix.format, values.data(), matrix.read_rows(0, matrix.rows, scratch), values.size());
  matrix = float_matrix(matrix.name, transposed(values, matrix.cols), matrix.cols);
}

// Older files have one matrix, in which each head has the rows of its keys and then those of its values.
void split_heads(Builder& b, LatentAttentionBlock& block, int plain, int value) {
  const Attention& a = block.attention;
  const int size = plain + value;
  const auto part = [&](int first, int rows) {
    const Matrix* matrix = b.file.part(b.name("attn_kv_b.weight"), a.heads * size, a.value_size, first, rows);
    b.spec.matrices.back().name = b.name("attn_kv_b.part");  // so that no adapter takes it for the tensor
    return Linear{matrix, {}};
  };
  for (int head = 0; head < a.heads; ++head) {
    block.from_latent.push_back(part(head * size + plain, value));
    block.to_latent.push_back(part(head * size, plain));
    transpose(b.spec.matrices.back());
  }
}

LatentAttentionBlock& latent_attention(Builder& b) {
  auto& block = b.add<LatentAttentionBlock>(b.norm("attn_norm"));
  b.attention_blocks.push_back(&block);
  Attention& a = block.attention;
  const bool split = b.file.flag("attention.key_length_mla", false);
  const std::string suffix = split ? "_mla" : "";
  const int query = b.file.count("attention.key_length" + suffix, kMaxHeadSize);
  const int value = b.file.count("attention.value_length" + suffix, kMaxHeadSize);
  a.heads = b.file.count("attention.head_count", kMaxHeads, {}, b.layer);
  a.key_size = b.file.count("rope.dimension_count", query - 1);
  a.value_size = b.file.count("attention.kv_lora_rank", kMaxHeadSize);
  a.kv_heads = 1, a.latent = true, a.owner = block.index, a.causal = b.spec.causal;
  a.scale = static_cast<float>(1 / std::sqrt(query));

  const int width = b.spec.width, plain = query - a.key_size;
  if (const int rank = b.file.count_or_none("attention.q_lora_rank", kMaxWidth); rank != 0) {
    block.wq_down = b.linear("attn_q_a", rank, width);
    block.q_norm = latent_norm(b, "attn_q_a_norm", rank);
    block.wq = b.linear("attn_q_b", a.heads * query, rank);
  } else {
    block.wq = b.linear("attn_q", a.heads * query, width);
  }
  const std::vector<Linear> cached =
      b.file.linears(b.name("attn_kv_a_mqa"), {a.value_size, a.key_size}, width);
  block.wv = cached[0], block.wk = cached[1];
  block.v_norm = latent_norm(b, "attn_kv_a_norm", a.value_size);
  if (split) {
    block.to_latent = b.file.linears(b.name("attn_k_b"), {a.value_size}, plain, a.heads);
    block.from_latent = b.file.linears(b.name("attn_v_b"), {value}, a.value_size, a.heads);
    b.file.skip(b.name("attn_kv_b."));  // some converters keep it too
    if (!block.to_latent[0].bias.empty() || !block.from_latent[0].bias.empty())
      b.file.unsupported("has biases in attn_k_b or attn_v_b, which llamacore does not run");
  } else {
    split_heads(b, block, plain, value);
  }
  block.wo = b.linear("attn_output", width, a.heads * value);
  return block;
}

}  // namespace

void deepseek2(Builder& b) {
  const int dense = b.file.count_or_none("leading_dense_block_count", INT_MAX);
  // With this key, YaRN scales the whole score, and not only the part that RoPE rotates.
  const double growth = b.file.string("rope.scaling.type", "") == "yarn"
                            ? b.file.number("rope.scaling.yarn_log_multiplier", 0)
                            : 0;
  const double magnitude = 1 + growth * std::log(std::max(b.file.number("rope.scaling.factor", 1), 1.0));
  while (b.next_layer()) {
    latent_attention(b).attention.scale *= static_cast<float>(magnitude * magnitude);
    if (b.layer < dense || !b.file.flag("expert_count", false)) {
      b.feed_forward(b.norm("ffn_norm"));
      continue;
    }
    // Some files do not name their function. All published models with a bias have sigmoids.
    ExpertsBlock& block = b.experts(b.norm("ffn_norm"));
    b.routing(block, /*sigmoid=*/b.file.has(b.name("exp_probs_b.bias")), /*normalized=*/false);
    if (!block.experts.router.sigmoid) block.experts.router.group_best = 1;  // DeepSeek V2
    b.shared_expert(block);
  }
  // These describe llama.cpp's cache, or experts that no layer has.
  b.file.skip_keys({"attention.head_count_kv", "attention.key_length", "attention.value_length", "expert_"});
  b.rope({.pairs = Pairs::kNeighbours});
  if (growth != 0) b.spec.ropes[0].magnitude = 1;
  b.head();
}

}  // namespace llamacore::families
