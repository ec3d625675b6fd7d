#include "load/families/families.h"

namespace llamacore::families {

// Llama, with queries that grow for each multiple of the original context length.
void mistral3(Builder& b) {
  llama(b);
  const auto temperature = static_cast<float>(b.file.number("attention.temperature_scale", 0));
  for (AttentionBlock* block : b.attention_blocks) {
    if (temperature == 0) break;
    block->attention.temperature = temperature;
    block->attention.temperature_length =
        b.file.count("rope.scaling.original_context_length", INT_MAX, b.spec.context_length);
  }
  // The key is transformers' `mscale_all_dim`.
  const double weight = b.file.number("rope.scaling.yarn_log_multiplier", 0);
  if (b.file.string("rope.scaling.type", "") == "yarn" && !b.file.has_key("rope.scaling.yarn_attn_factor"))
    b.spec.ropes[0].magnitude /=
        1 + 0.1 * weight * std::log(std::max(1.0, b.file.number("rope.scaling.factor", 1)));
}

}  // namespace llamacore::families
