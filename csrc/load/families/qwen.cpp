#include "load/families/families.h"
#include "load/families/recurrent.h"
#include "model/blocks/delta_net.h"

namespace llamacore::families {
namespace {

void qwen(Builder& b, bool head_norms) {
  while (b.next_layer()) {
    AttentionBlock& block = b.attention(b.norm("attn_norm"), b.slides());
    if (head_norms) b.query_key_norms(block);
    b.dense_or_experts(b.norm("ffn_norm"));
  }
  b.rope();
  b.head();
}

// The first files of Qwen3-Next have one matrix, which gives each key head its query, key, values and gates.
void regroup_inputs(Builder& b, DeltaNetBlock& block) {
  const DeltaRule& rule = block.rule;
  const int size = rule.head_size, values = rule.value_heads / rule.key_heads * size,
            group = 2 * (size + values);
  const auto matrix = [&](const char* name, std::initializer_list<std::pair<int, int>> runs) {
    std::vector<int> rows;
    for (const auto& [first, count] : runs) {
      for (int i = 0; i < rule.key_heads * count; ++i) rows.push_back(i / count * group + first + i % count);
    }
    return Linear{
        b.file.regrouped(b.name("ssm_in.weight"), rule.key_heads * group, b.spec.width, rows, b.name(name)),
        {}};
  };
  block.qkv = matrix("attn_qkv.weight", {{0, size}, {size, size}, {2 * size, values}});
  block.gate = matrix("attn_gate.weight", {{2 * size + values, values}});
}

void delta_net(Builder& b, bool grouped) {
  auto& block = b.add<DeltaNetBlock>(b.norm("attn_norm"));
  DeltaRule& rule = block.rule;
  rule.key_heads = b.file.count("ssm.group_count", kMaxHeads);
  rule.value_heads = b.file.count("ssm.time_step_rank", kMaxHeads);
  rule.head_size = b.file.count("ssm.state_size", kMaxHeadSize);
  rule.taps = b.file.count("ssm.conv_kernel", Convolution::kMostTaps);
  const int heads = rule.value_heads, inner = heads * rule.head_size, width = b.spec.width;
  if (heads % rule.key_heads != 0 || rule.head_size % 2 != 0 ||
      b.file.count("ssm.inner_size", kMaxWidth) != inner)
    b.file.invalid("the sizes of its recurrent layers do not agree");

  const auto pair = [&](const char* fused, const char* first, const char* second, int rows, int more) {
    if (b.has(fused)) return b.file.linears(b.name(fused), {rows, more}, width);
    return std::vector{b.linear(first, rows, width), b.linear(second, more, width)};
  };
  if (grouped && b.has("ssm_in")) {
    regroup_inputs(b, block);
  } else {
    const std::vector<Linear> wide = pair("attn_qkv_gate", "attn_qkv", "attn_gate", rule.channels(), inner);
    block.qkv = wide[0], block.gate = wide[1];
  }
  if (grouped) {
    block.beta = b.linear("ssm_ba", 2 * heads, width);
  } else {
    const std::vector<Linear> narrow = pair("ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads, heads);
    block.beta = narrow[0], block.alpha = narrow[1];
  }
  rule.norm = b.norm("ssm_norm", rule.head_size);
  block.out = b.linear("ssm_out", width, inner);

  read_convolution(b, rule, "ssm_conv1d", rule.channels(), /*biased=*/false);
  rule.decay = b.file.vector(b.name("ssm_a"), heads);
  rule.alpha_bias = b.file.vector(b.name("ssm_dt.bias"), heads);
  rule.grouped = grouped, rule.epsilon = rule.norm.epsilon;
}

void hybrid(Builder& b, bool grouped) {
  const int interval = b.file.count("full_attention_interval", INT_MAX, 4);
  while (b.next_layer()) {
    const bool usual = (b.layer + 1) % interval != 0;
    if (!b.drafting && b.file.flag("attention.recurrent_layers", usual, b.layer)) {
      delta_net(b, grouped);
    } else {
      AttentionBlock& block = b.attention(b.norm("attn_norm"), /*slides=*/false, /*gated=*/true);
      if (block.attention.value_size != block.attention.key_size)
        b.file.invalid("its keys and values differ in size");
      b.query_key_norms(block);
    }
    if (auto* block = dynamic_cast<ExpertsBlock*>(&b.dense_or_experts(b.norm("post_attention_norm")))) {
      block->shared = b.network("_shexp", b.file.cols_of(b.name("ffn_down_shexp.weight"), kMaxWidth));
      block->shared_gate = b.linear("ffn_gate_inp_shexp", 1, b.spec.width);
    }
  }
  b.file.skip_keys({"attention.head_count", "attention.key_length", "attention.value_length",
                    "ssm."});  // if all layers are of one kind
  b.rope();
  b.head();
}

}  // namespace

void qwen2(Builder& b) { qwen(b, /*head_norms=*/false); }
void qwen3(Builder& b) { qwen(b, /*head_norms=*/true); }
void qwen3next(Builder& b) { hybrid(b, /*grouped=*/true); }
void qwen35(Builder& b) { hybrid(b, /*grouped=*/false); }

}  // namespace llamacore::families
