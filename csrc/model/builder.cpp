#include "model/builder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/error.h"

namespace llamacore {
namespace {

constexpr int kMaxLayers = 512;
constexpr int kMaxExperts = 1024;
constexpr int kMaxTaps = 16;

}  // namespace

Builder::Builder(Loader& file, Spec& spec, Norms norms)
    : file_(file),
      spec_(spec),
      norms_(norms),
      epsilon_(static_cast<float>(file.number(norms == Norms::kRms ? "attention.layer_norm_rms_epsilon"
                                                                   : "attention.layer_norm_epsilon"))) {
  spec.width = file.count("embedding_length", kMaxWidth);
  spec.context_length = file.count("context_length", INT_MAX);
  spec.vocab_size = file.rows_of("token_embd.weight");
  spec.embedding = file.matrix("token_embd.weight", spec.vocab_size, spec.width);

  // The last blocks may be a draft head for speculation, which no result depends on.
  const int blocks = file.count("block_count", kMaxLayers);
  const int drafts = file.count_or_none("nextn_predict_layers", blocks - 1);
  for (int i = blocks - drafts; i < blocks; ++i) file.skip(text("blk.", i, "."));
  spec.layers.resize(blocks - drafts);
}

Layer* Builder::next_layer() {
  const bool more = ++index_ < std::ssize(spec_.layers);
  block_ = more ? text("blk.", index_, ".") : "";
  return more ? &layer() : nullptr;
}

Norm Builder::norm(const std::string& tensor, int size) {
  if (size == 0) size = spec_.width;
  Norm out{file_.vector(name(tensor) + ".weight", size), epsilon_, norms_ == Norms::kLayer, {}};
  if (file_.has(name(tensor) + ".bias")) out.bias = file_.vector(name(tensor) + ".bias", size);
  return out;
}

void Builder::slide(int period, int default_window) {
  const std::string pattern = "attention.sliding_window_pattern";
  file_.skip_keys({pattern.c_str()});
  if (!file_.flag("attention.sliding_window", default_window > 0)) return;
  spec_.sliding_window = file_.count("attention.sliding_window", INT_MAX, default_window);
  // Phi-3's long models state a window that no text fills. Without it, a sequence can return to any length.
  if (period == 0 && spec_.sliding_window >= spec_.context_length) return;
  if (file_.is_array(pattern)) {
    layer().attention.slides = file_.flag(pattern, false, index_);
  } else {
    if (file_.has_key(pattern)) period = file_.count_or_none(pattern, INT_MAX);
    layer().attention.slides = period == 0 || (index_ + 1) % period != 0;
  }
}

Attention& Builder::heads(const std::string& suffix) {
  Attention& a = layer().attention;
  a.heads = file_.count("attention.head_count", kMaxHeads, {}, index_);
  a.kv_heads = file_.count("attention.head_count_kv", a.heads, a.heads, index_);
  a.key_size = file_.count("attention.key_length" + suffix, kMaxHeadSize, spec_.width / a.heads);
  a.value_size = file_.count("attention.value_length" + suffix, kMaxHeadSize, spec_.width / a.heads);
  if (a.heads % a.kv_heads != 0)
    file_.invalid(text(a.heads, " heads cannot share ", a.kv_heads, " key heads"));
  const double scale = file_.number("attention.scale", 0);
  a.scale = static_cast<float>(scale != 0 ? scale : 1 / std::sqrt(a.key_size));
  a.causal = file_.flag("attention.causal", true);
  a.layer = index_;
  return a;
}

Attention& Builder::attention() {
  Layer& l = layer();
  Attention& a = heads();
  const int q = a.heads * a.key_size * (l.gated ? 2 : 1);
  const int k = a.kv_heads * a.key_size, v = a.kv_heads * a.value_size;
  if (has("attn_qkv")) {
    const std::vector<Linear> parts = file_.linears(name("attn_qkv"), {q, k, v}, spec_.width);
    l.wq = parts[0], l.wk = parts[1], l.wv = parts[2];
  } else {
    l.wq = linear("attn_q", q, spec_.width);
    l.wk = linear("attn_k", k, spec_.width);
    l.wv = linear("attn_v", v, spec_.width);
  }
  l.wo = linear("attn_output", spec_.width, a.heads * a.value_size);
  return a;
}

void Builder::query_key_norms() {
  Layer& l = layer();
  l.q_norm = norm("attn_q_norm", l.attention.key_size);
  if (l.wk) l.k_norm = norm("attn_k_norm", l.attention.key_size);
}

void Builder::alibi(double max_bias) {
  Attention& a = layer().attention;
  const auto whole = static_cast<int>(std::bit_floor<unsigned>(a.heads));
  for (int head = 0; head < a.heads && max_bias > 0; ++head) {
    const double share = head < whole ? head + 1 : head - whole + 0.5;
    a.slopes.push_back(static_cast<float>(std::exp2(-max_bias * share / whole)));
  }
}

void Builder::recurrence() {
  Recurrence& net = layer().recurrence.emplace();
  net.layer = index_;
  net.key_heads = file_.count("ssm.group_count", kMaxHeads);
  net.value_heads = file_.count("ssm.time_step_rank", kMaxHeads);
  net.head_size = file_.count("ssm.state_size", kMaxHeadSize);
  net.taps = file_.count("ssm.conv_kernel", kMaxTaps);
  const int heads = net.value_heads, inner = heads * net.head_size, channels = net.channels();
  if (heads % net.key_heads != 0 || net.head_size % 2 != 0 ||
      file_.count("ssm.inner_size", kMaxWidth) != inner)
    file_.invalid("the sizes of its recurrent layers do not agree");

  const auto pair = [&](const char* fused, const char* first, const char* second, int rows, int more) {
    if (has(fused)) return file_.linears(name(fused), {rows, more}, spec_.width);
    return std::vector{linear(first, rows, spec_.width), linear(second, more, spec_.width)};
  };
  const std::vector<Linear> wide = pair("attn_qkv_gate", "attn_qkv", "attn_gate", channels, inner);
  const std::vector<Linear> narrow = pair("ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads, heads);
  net.qkv = wide[0], net.gate = wide[1], net.beta = narrow[0], net.alpha = narrow[1];

  const std::vector<float> by_channel = file_.vector(name("ssm_conv1d.weight"), net.taps, channels);
  for (int tap = 0; tap < net.taps; ++tap) {
    for (size_t i = tap; i < by_channel.size(); i += net.taps) net.filter.push_back(by_channel[i]);
  }
  net.decay = file_.vector(name("ssm_a"), heads);
  net.alpha_bias = file_.vector(name("ssm_dt.bias"), heads);
  net.norm = norm("ssm_norm", net.head_size);
  layer().wo = linear("ssm_out", spec_.width, inner);
}

FeedForward Builder::network(const std::string& suffix, int hidden) {
  return {linear("ffn_gate" + suffix, hidden, spec_.width), linear("ffn_up" + suffix, hidden, spec_.width),
          linear("ffn_down" + suffix, spec_.width, hidden)};
}

void Builder::feed_forward(Gate gate) {
  const int hidden = file_.count("feed_forward_length", kMaxWidth, {}, index_);
  if (gate == Gate::kApart) {
    layer().ffn = network("", hidden);
    return;
  }
  const std::vector<Linear> parts = gate == Gate::kFused
                                        ? file_.linears(name("ffn_up"), {hidden, hidden}, spec_.width)
                                        : std::vector{linear("ffn_up", hidden, spec_.width), Linear()};
  layer().ffn = {parts[0], parts[1], linear("ffn_down", spec_.width, hidden)};
}

void Builder::experts() {
  Experts& experts = layer().experts;
  const int count = file_.count("expert_count", kMaxExperts), width = spec_.width;
  const int hidden = file_.cols_of(name("ffn_down_exps.weight"), kMaxWidth);
  experts.used = file_.count("expert_used_count", count);
  experts.router = linear("ffn_gate_inp", count, width);
  const auto stack = [&](const char* tensor, std::initializer_list<int> rows, int cols) {
    return file_.linears(name(tensor), rows, cols, count);
  };
  const bool fused = has("ffn_gate_up_exps");
  const auto gates =
      fused ? stack("ffn_gate_up_exps", {hidden, hidden}, width) : stack("ffn_gate_exps", {hidden}, width);
  const auto ups = fused ? gates : stack("ffn_up_exps", {hidden}, width);
  const auto downs = stack("ffn_down_exps", {width}, hidden);
  for (size_t e = 0; e < downs.size(); ++e)
    experts.each.push_back({gates[fused ? 2 * e : e], ups[fused ? 2 * e + 1 : e], downs[e]});
  if (file_.has(name("ffn_down_exps.scale")))
    experts.scales = file_.vector(name("ffn_down_exps.scale"), count);
}

void Builder::rope(Pairs pairs, const RopeDefaults& defaults) {
  std::array<int, 2> head_sizes{};
  for (Layer& l : spec_.layers) {
    if (l.recurrence) continue;
    Attention& a = l.attention;
    a.split_pairs = pairs == Pairs::kHalves;
    a.rope = defaults.sliding_apart && a.slides ? 1 : 0;
    if (head_sizes[a.rope] != 0 && head_sizes[a.rope] != a.key_size) file_.invalid("its head sizes differ");
    head_sizes[a.rope] = a.key_size;
  }
  spec_.ropes = {head_sizes[0] != 0 ? read_rope(file_, head_sizes[0], spec_.context_length, defaults)
                                    : Rope()};
  if (head_sizes[1] != 0) spec_.ropes.push_back(read_sliding_rope(file_, head_sizes[1]));
  // A table that no layer uses has no effect.
  if (head_sizes[0] == 0) file_.skip_keys({"rope."});
  if (head_sizes[1] == 0 && defaults.sliding_apart)
    file_.skip_keys({"rope.freq_base_swa", "rope.local.freq_base", "rope.dimension_count_swa"});
  if (!spec_.ropes[0].long_frequencies.empty()) {
    spec_.short_context = file_.count("rope.scaling.original_context_length", INT_MAX);
    for (Rope& rope : spec_.ropes) {
      if (rope.long_frequencies.empty()) rope.long_frequencies = rope.frequencies;
    }
  }
}

void Builder::learned_positions() {
  const int rows = file_.rows_of("position_embd.weight");
  spec_.positions = file_.matrix("position_embd.weight", rows, spec_.width);
  spec_.context_length = std::min(spec_.context_length, rows);
}

// `convert` once wrote `gelu_exact` only if it was true. Its files differ from llama.cpp's by `vocab_size`.
void Builder::gelu(bool exact) {
  spec_.activation.kind =
      file_.flag("gelu_exact", exact && !file_.has_key("vocab_size")) ? Curve::kExactGelu : Curve::kGelu;
}

void Builder::head() {
  spec_.final_norm = norm("output_norm");
  spec_.head = has("output") ? linear("output", spec_.vocab_size, spec_.width) : Linear{spec_.embedding, {}};
  ranking_head();
}

void Builder::ranking_head() {
  int width = spec_.width;
  if (has("cls")) {
    spec_.pooler = linear("cls", file_.rows_of("cls.weight"), width);
    width = spec_.pooler.weight->rows;
  }
  if (has("cls.output")) spec_.classifier = linear("cls.output", file_.rows_of("cls.output.weight"), width);
}

}  // namespace llamacore
