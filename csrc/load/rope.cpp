// RoPE's frequencies, with a file's divisors and its linear, YaRN or LongRoPE scaling folded in.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "load/builder.h"

namespace llamacore {
namespace {

// Ollama's Gemma 3 has its own names for the two bases.
double base_of(const Loader& file, const std::string& suffix) {
  return file.number("rope.freq_base" + suffix,
                     file.number(suffix.empty() ? "rope.global.freq_base" : "rope.local.freq_base", 10000));
}

// YaRN leaves alone the pairs that rotate `beta_fast` times or more within the original context, slows by
// `factor` those that rotate `beta_slow` times or less, and ramps between them.
void apply_yarn(Rope& rope, const Loader& file, double factor, int original_length, bool truncate) {
  const auto dims = static_cast<double>(2 * rope.frequencies.size());
  const auto pair_at = [&](const char* key, double usual) {
    const double stated = file.number(key, 0), rotations = stated != 0 ? stated : usual;
    return dims * std::log(original_length / (2 * std::numbers::pi * rotations)) /
           (2 * std::log(base_of(file, "")));
  };
  double low = pair_at("rope.scaling.yarn_beta_fast", 32), high = pair_at("rope.scaling.yarn_beta_slow", 1);
  if (file.flag("rope.scaling.yarn_truncate", truncate)) low = std::floor(low), high = std::ceil(high);
  low = std::max(0.0, low), high = std::min(dims - 1, high);
  for (size_t j = 0; j < rope.frequencies.size(); ++j) {
    const double ramp = std::clamp((static_cast<double>(j) - low) / std::max(0.001, high - low), 0.0, 1.0);
    rope.frequencies[j] *= 1 - ramp + ramp / factor;
  }
  // The key is transformers' `attention_factor`, the whole magnitude. llama.cpp's converter also fills it
  // from an `attn_factor`, which transformers ignores. That one is known by being the usual magnitude's
  // inverse.
  const double usual = 1 + 0.1 * std::log(factor), stated = file.number("rope.scaling.yarn_attn_factor", 0);
  rope.magnitude = stated == 0 || std::abs(stated * usual - 1) < 1e-6 ? rope.magnitude * usual : stated;
}

std::vector<double> plain_frequencies(const Loader& file, int head_size, const std::string& suffix) {
  const int dims = file.count("rope.dimension_count" + suffix, head_size, head_size);
  const double base = base_of(file, suffix);
  if (dims % 2 != 0) file.invalid(text("RoPE cannot rotate ", dims, " dimensions in pairs"));
  if (base <= 1) file.invalid(text("the RoPE base is ", base));
  std::vector<double> frequencies(dims / 2);
  for (int j = 0; j < dims / 2; ++j) frequencies[j] = std::pow(base, -2.0 * j / dims);
  return frequencies;
}

std::vector<double> divided(Loader& file, std::vector<double> frequencies, const std::string& tensor) {
  if (!file.has(tensor)) return frequencies;
  for (size_t j = 0; const float divisor : file.vector(tensor, static_cast<int>(frequencies.size()))) {
    if (divisor <= 0) file.invalid(text("'", tensor, "' holds a value that is not positive"));
    frequencies[j++] /= divisor;
  }
  return frequencies;
}

Rope scaled_rope(Loader& file, int head_size, int context_length, bool yarn_truncate) {
  const std::vector<double> plain =
      divided(file, plain_frequencies(file, head_size, ""), "rope_freqs.weight");
  Rope rope{
      divided(file, plain, "rope_factors_short.weight"), file.number("rope.scaling.attn_factor", 1), {}};
  const std::string_view scaling = file.string("rope.scaling.type", "linear");
  const std::string original_key = "rope.scaling.original_context_length";
  const int original = file.flag(original_key, false) ? file.count(original_key, INT_MAX) : context_length;
  double factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 0));
  if (scaling != "yarn") file.skip_keys({"rope.scaling.yarn_"});
  if (file.has("rope_factors_long.weight")) {
    rope.long_frequencies = divided(file, plain, "rope_factors_long.weight");
    if (factor == 0) factor = static_cast<double>(context_length) / original;
    if (factor > 1)
      rope.magnitude =
          file.number("rope.scaling.attn_factor", std::sqrt(1 + std::log(factor) / std::log(original)));
    return rope;
  }

  if (factor == 0) factor = 1;
  if (scaling == "linear") {
    for (double& frequency : rope.frequencies) frequency /= factor;
  } else if (scaling == "yarn") {
    apply_yarn(rope, file, factor, original, yarn_truncate);
  } else if (scaling != "none") {
    fail<UnsupportedModelError>("llamacore has linear and yarn RoPE scaling, not '", scaling, "'");
  }
  return rope;
}

// M-RoPE's sections say how many pairs go by the time, the row and the column. Qwen2-VL has them one after
// another, and later models take turns. Pairs that are left over go by the time.
std::vector<uint8_t> mrope_axes(const Loader& file, int pairs, bool interleaved) {
  const auto section = [&](int axis) {
    const char* key = "rope.dimension_sections";
    return file.flag(key, false, axis) ? file.count(key, kMaxHeadSize, {}, axis) : 0;
  };
  std::vector<uint8_t> axes(pairs);
  for (int axis = 1, first = section(0); axis < 3; first += section(axis++)) {
    for (int i = 0; i < section(axis); ++i) {
      if (const int pair = interleaved ? 3 * i + axis : first + i; pair < pairs)
        axes[pair] = static_cast<uint8_t>(axis);
    }
  }
  return axes;
}

}  // namespace

void Builder::rope(const RopeStyle& style) {
  std::array<int, 2> head_sizes{};
  for (AttentionBlock* block : attention_blocks) {
    Attention& a = block->attention;
    a.split_pairs = style.pairs == Pairs::kHalves;
    if (const char* key = "attention.rope_pattern"; file.is_array(key) && !style.sliding_apart)
      block->rotates = file.flag(key, true, block->layer);
    a.rope = !block->rotates || (style.sliding_apart && a.slides) ? 1 : 0;
    if (!block->rotates) continue;  // the second RoPE is then empty
    if (head_sizes[a.rope] != 0 && head_sizes[a.rope] != a.key_size) file.invalid("its head sizes differ");
    head_sizes[a.rope] = a.key_size;
  }
  spec.ropes = {head_sizes[0] != 0
                    ? scaled_rope(file, head_sizes[0], spec.context_length, style.yarn_truncate)
                    : Rope()};
  spec.ropes.push_back(head_sizes[1] != 0 ? Rope{plain_frequencies(file, head_sizes[1], "_swa"), 1, {}}
                                          : Rope());
  if (file.is_array("rope.dimension_sections")) {
    spec.ropes[0].axes =
        mrope_axes(file, static_cast<int>(spec.ropes[0].frequencies.size()), spec.architecture != "qwen2vl");
  }
  // A RoPE that no layer uses has no effect.
  if (head_sizes[0] == 0) file.skip_keys({"rope."});
  if (style.sliding_apart)
    file.skip_keys({"rope.freq_base_swa", "rope.local.freq_base", "rope.dimension_count_swa"});
  if (spec.ropes[0].long_frequencies.empty()) return;
  spec.short_context = file.count("rope.scaling.original_context_length", INT_MAX);
  for (Rope& rope : spec.ropes) {
    if (rope.long_frequencies.empty()) rope.long_frequencies = rope.frequencies;
  }
}

}  // namespace llamacore
