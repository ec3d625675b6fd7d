#include "load/families/families.h"
#include "load/families/qwen4.h"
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

DeltaNetBlock& delta_net(Builder& b, Norm pre_norm, bool grouped) {
  auto& block = b.add<DeltaNetBlock>(std::move(pre_norm));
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
  return block;
}

bool is_recurrent(const Builder& b) {
  const bool usual = (b.layer + 1) % b.file.count("full_attention_interval", INT_MAX, 4) != 0;
  return !b.drafting && b.file.flag("attention.recurrent_layers", usual, b.layer);
}

AttentionBlock& gated_attention(Builder& b, Norm pre_norm) {
  AttentionBlock& block = b.attention(std::move(pre_norm), /*slides=*/false, /*gated=*/true);
  if (block.attention.value_size != block.attention.key_size)
    b.file.invalid("its keys and values differ in size");
  b.query_key_norms(block);
  return block;
}

void gated_shared_expert(Builder& b, ExpertsBlock& block) {
  block.shared = b.network("_shexp", b.file.cols_of(b.name("ffn_down_shexp.weight"), kMaxWidth));
  block.shared_gate = b.linear("ffn_gate_inp_shexp", 1, b.spec.width);
}

void hybrid_rope(Builder& b) {
  b.file.skip_keys({"attention.head_count", "attention.key_length", "attention.value_length",
                    "ssm."});  // if all layers are of one kind
  b.rope();
}

void hybrid(Builder& b, bool grouped) {
  while (b.next_layer()) {
    if (is_recurrent(b)) {
      delta_net(b, b.norm("attn_norm"), grouped);
    } else {
      gated_attention(b, b.norm("attn_norm"));
    }
    if (auto* block = dynamic_cast<ExpertsBlock*>(&b.dense_or_experts(b.norm("post_attention_norm"))))
      gated_shared_expert(b, *block);
  }
  hybrid_rope(b);
  b.head();
}

}  // namespace

void qwen2(Builder& b) { qwen(b, /*head_norms=*/false); }
void qwen3(Builder& b) { qwen(b, /*head_norms=*/true); }
void qwen3vl(Builder& b) {
  b.spec.deepstack_layers = b.file.count_or_none("n_deepstack_layers", b.spec.layers - 1);
  qwen3(b);
}
void qwen3next(Builder& b) { hybrid(b, /*grouped=*/true); }
void qwen35(Builder& b) { hybrid(b, /*grouped=*/false); }

void qwen4exp(Builder& b) {
  Streams streams(b);
  std::vector<Indexer*> indexers;
  while (b.next_layer()) {
    streams.add_ngrams();
    streams.around("hc_attn", [&]() -> Block& {
      if (is_recurrent(b)) {
        DeltaNetBlock& block = delta_net(b, {}, /*grouped=*/false);
        block.rule.gate = Activation::kSigmoid;
        return block;
      }
      Indexer* indexer = add_indexer(b);
      if (indexer != nullptr) indexers.push_back(indexer);
      AttentionBlock& block = gated_attention(b, {});
      block.attention.sparse = indexer != nullptr;
      return block;
    });
    streams.around("hc_ffn", [&]() -> Block& {
      ExpertsBlock& block = b.experts({});
      gated_shared_expert(b, block);
      return block;
    });
  }
  hybrid_rope(b);
  for (Indexer* indexer : indexers) {
    indexer->rope = b.spec.ropes[0];
    if (2 * std::ssize(indexer->rope.frequencies) > indexer->cache.value_size ||
        b.spec.short_context != INT_MAX)
      b.file.invalid("its RoPE does not fit its indexer");
  }
  b.file.skip_keys({"attention.indexer.", "attention.compress_ratios"});  // if no layer is sparse
  streams.mix(b.drafting ? text("blk.", b.spec.layers - 1, ".nextn.hc_head") : "output_hc",
              /*injects=*/false);
  b.head(/*logits=*/true, /*final_norm=*/"");
}

}  // namespace llamacore::families
