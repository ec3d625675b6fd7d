// The builders of image encoders, by the projector type of llama.cpp's mmproj files.
#include <cmath>
#include <utility>

#include "base/error.h"
#include "vision/builder.h"

namespace llamacore::mmproj {
namespace {

ProjectorBlock& siglip(VisionBuilder& b) {
  b.layer_norms = true;
  b.patches();
  while (b.next_layer()) b.attention(), b.feed_forward();
  return b.projector(b.norm("v.post_ln"));
}

void idefics3(VisionBuilder& b) {
  b.merge(2);
  siglip(b).last = b.linear("mm.model.fc", b.joined_width());
}

// Its last matrix is stored transposed.
void gemma3(VisionBuilder& b) {
  b.merge(4);
  ProjectorBlock& block = siglip(b);
  b.average(block);
  b.layer_norms = false;
  block.joined_norm = b.norm("mm.soft_emb_norm");
  const char* name = "mm.input_projection.weight";
  const int rows = b.file.cols_of(name, kMaxWidth);
  const std::vector<float> stored = b.file.vector(name, rows, b.spec.width);
  block.last.weight = &b.spec.matrices.emplace_back(float_matrix(name, transposed(stored, rows), rows));
}

template <size_t kCount>
std::array<Clamps, kCount> gemma4_clamps(VisionBuilder& b, const std::array<const char*, kCount>& matrices) {
  std::array<Clamps, kCount> out{};
  for (size_t i = 0; i < kCount; ++i) {
    const auto limit = [&](const char* end) { return b.file.vector(b.layer_name(matrices[i]) + end, 1)[0]; };
    out[i] = {{limit(".input_min"), limit(".input_max")}, {limit(".output_min"), limit(".output_max")}};
  }
  return out;
}

// Each half of a head is a RoPE of its own. Swapping a head's two middle quarters makes them one.
void gemma4_attention(VisionBuilder& b, AttentionBlock& block) {
  const int width = b.spec.width, size = b.head_size(), quarter = size / 4;
  std::vector<int> order(width);
  for (int i = 0; i < width; ++i) order[i] = i + quarter * std::array{0, 1, -1, 0}[i % size / quarter];
  const auto reordered = [&](const char* matrix, const char* head_norm, Norm& norm) {
    const Norm stored = norm = b.norm(b.layer_name(head_norm), size);
    for (int i = 0; i < size; ++i) norm.weight[i] = stored.weight[order[i]];
    const std::string name = b.layer_name(matrix) + ".weight";
    return Linear{b.file.regrouped(name, width, width, order, name), {}};
  };
  if (block.wq)
    b.file.unsupported("has fused queries and keys, which llamacore does not run in this encoder");
  block.wq = reordered("attn_q", "attn_q_norm", block.attention.q_norm);
  block.wk = reordered("attn_k", "attn_k_norm", block.attention.k_norm);
  block.v_norm = b.uniform_norm(size), block.attention.scale = 1;
  block.post_norm = b.norm(b.layer_name("attn_post_norm"));
}

void gemma4(VisionBuilder& b) {
  b.merge(3);
  b.patches();
  b.rope(100, /*rows_first=*/false);
  while (b.next_layer()) {
    if (b.file.has(b.layer_name("attn_q.input_min"))) {
      auto& block = b.heads<ClampedAttentionBlock>();
      gemma4_attention(b, block);
      block.clamps = gemma4_clamps(b, std::array{"attn_q", "attn_k", "attn_v", "attn_out"});
      auto& ffn = b.feed_forward<ClampedFeedForwardBlock>();
      ffn.clamps = gemma4_clamps(b, std::array{"ffn_gate", "ffn_up", "ffn_down"});
      if (!ffn.ffn.up) b.file.invalid("its feed-forward networks have no gate");
    } else {
      gemma4_attention(b, b.heads());
      b.feed_forward();
    }
    b.spec.blocks.back()->post_norm = b.norm(b.layer_name("ffn_post_norm"));
  }
  const int width = b.spec.width;
  ProjectorBlock& block = b.projector({});
  b.average(block, std::sqrt(static_cast<float>(width)));
  if (b.file.has("v.std_bias")) {
    const std::vector<float> bias = b.file.vector("v.std_bias", width),
                             scale = b.file.vector("v.std_scale", width);
    for (int i = 0; i < width; ++i) block.factors[i] *= scale[i], block.offsets[i] = -bias[i] * scale[i];
  }
  block.joined_norm = b.uniform_norm(width);
  block.last = b.linear("mm.input_projection", width);
}

// It has no layers, and a patch is as large as a whole square of the other's.
void gemma4_unified(VisionBuilder& b) {
  const int side = b.merge(3) * b.file.count("patch_size", kLargestPatch), width = b.spec.width;
  b.spec.merged = 1, b.spec.patch_values = 3 * side * side;
  const Norm last_norm = b.uniform_norm(width);
  b.layer_norms = true, b.epsilon = 1e-5F;
  auto& patches = b.add<PatchBlock>();
  patches.pixel_norm = b.norm("v.patch_norm.1", b.spec.patch_values);
  patches.projection = b.file.linear("v.patch_embd", width, b.spec.patch_values);
  patches.patch_norm = b.norm("v.patch_norm.2");
  b.layer = b.spec.layers = 0;
  ProjectorBlock& block = b.projector(b.norm("v.patch_norm.3"));
  block.joined_norm = last_norm;
  block.last = b.linear("mm.input_projection", width);
}

void pixtral(VisionBuilder& b) {
  b.merge(1);
  b.patches();
  b.rope(10000, /*rows_first=*/true, /*offset=*/0.5);
  while (b.next_layer()) b.attention().attention.split_pairs = false, b.feed_forward();
  ProjectorBlock& block = b.projector(b.has("mm.input_norm") ? b.norm("mm.input_norm") : Norm());
  block.join = ProjectorBlock::kChannelByChannel;
  if (b.has("mm.patch_merger")) block.mixer = b.linear("mm.patch_merger", b.joined_width());
  b.two_layers(block, "mm.1", "mm.2", block.mixer ? block.mixer.rows() : b.joined_width());
}

void qwen25(VisionBuilder& b) {
  b.merge(2);
  b.patches();
  b.rope(10000, /*rows_first=*/true);
  const int period = b.file.count("n_wa_pattern", kMostLayers);
  if (b.spec.layers % period != 0)
    b.file.unsupported("ends with windowed attention, which llamacore does not run");
  b.spec.windowed = true;
  while (b.next_layer()) {
    (b.layer + 1) % period == 0 ? b.attention() : b.attention<WindowAttentionBlock>();
    b.feed_forward();
  }
  b.two_layers(b.projector(b.norm("v.post_ln")), "mm.0", "mm.2", b.joined_width());
}

void qwen3(VisionBuilder& b) {
  b.layer_norms = true;
  b.merge(2);
  b.patches();
  b.rope(10000, /*rows_first=*/true);
  while (b.next_layer()) {
    b.attention(), b.feed_forward();
    const std::string deepstack = text("v.deepstack.", b.layer, ".");
    if (!b.has(deepstack + "norm")) continue;
    ProjectorBlock& block = b.projector({});
    block.plane = b.spec.planes++;
    block.joined_norm = b.norm(deepstack + "norm", b.joined_width());
    b.two_layers(block, deepstack + "fc1", deepstack + "fc2", b.joined_width());
  }
  b.two_layers(b.projector(b.norm("v.post_ln")), "mm.0", "mm.2", b.joined_width());
}

constexpr auto kBuilders = std::to_array<std::pair<std::string_view, void (*)(VisionBuilder&)>>({
    {"gemma3", gemma3},
    {"gemma4uv", gemma4_unified},
    {"gemma4v", gemma4},
    {"idefics3", idefics3},
    {"pixtral", pixtral},
    {"qwen2.5vl_merger", qwen25},
    {"qwen3vl_merger", qwen3},
});

}  // namespace

std::unique_ptr<VisionSpec> read_encoder(const Gguf& file) {
  const std::string_view type =
      file.string("clip.projector_type").value_or(file.string("clip.vision.projector_type").value_or(""));
  const auto found = std::ranges::find(kBuilders, type, [](const auto& each) { return each.first; });
  if (found == kBuilders.end())
    fail<UnsupportedModelError>(file.path(), " has the projector type '", type,
                                "', which llamacore does not run");
  auto spec = std::make_unique<VisionSpec>();
  VisionBuilder builder(file, *spec);
  found->second(builder);
  builder.file.check_all_used();
  for (const auto& block : spec->blocks) {
    const auto* projector = dynamic_cast<const ProjectorBlock*>(block.get());
    if (projector == nullptr) continue;
    if (spec->result_width != 0 && spec->result_width != projector->last.rows())
      builder.file.invalid("its projectors differ in width");
    spec->result_width = projector->last.rows();
  }
  return spec;
}

}  // namespace llamacore::mmproj
