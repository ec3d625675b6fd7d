// The builders of image encoders, by the projector type of llama.cpp's mmproj files.
#include <cmath>
#include <utility>

#include "base/error.h"
#include "load/builder.h"
#include "load/float_matrix.h"
#include "vision/blocks.h"

namespace llamacore::mmproj {
namespace {

constexpr int kMostLayers = 512, kLargestPatch = 256, kLargestMerge = 16;

// The parts that the encoders have in common. Tensor names are whole, and `layer_name` makes a layer's.
class VisionBuilder {
 public:
  VisionBuilder(const Gguf& gguf, VisionSpec& encoder)
      : file(gguf, "clip.vision", encoder.matrices), spec(encoder), gguf_(gguf) {
    spec.causal = false, spec.context_length = INT_MAX;
    spec.width = file.count("embedding_length", kMaxWidth);
    spec.layers = file.count_or_none("block_count", kMostLayers);
    spec.ropes.resize(1);
    epsilon = static_cast<float>(file.number("attention.layer_norm_epsilon"));
    if (file.flag("gelu_exact", false)) activation.kind = Activation::kExactGelu;
    if (gguf.integer("clip.use_silu").value_or(0) != 0) activation.kind = Activation::kSilu;
    // These are for the Python package, or for sound, or the tensors say the same.
    file.skip_keys({"image_", "preproc_", "projection_dim", "projector_type", "is_deepstack_layers",
                    "window_size", "attention.head_count"});
    for (const char* unused : {"v.position_embd.", "v.token_embd.img_break", "a.", "mm.a."})
      file.skip(unused);
  }

  bool next_layer() { return ++layer < spec.layers; }
  std::string layer_name(const char* tensor) const { return text("v.blk.", layer, ".", tensor); }
  bool has(const std::string& tensor) const { return file.has(tensor + ".weight"); }
  int head_size() const {
    const int heads = file.count("attention.head_count", kMaxHeads);
    if (spec.width % heads != 0 || spec.width / heads > kMaxHeadSize)
      file.invalid(text("its width does not divide into ", heads, " heads"));
    return spec.width / heads;
  }

  template <class Kind>
  Kind& add(Norm pre_norm = {}) {
    return spec.append<Kind>(layer, std::move(pre_norm));
  }

  Norm norm(const std::string& tensor, int size = 0) {
    if (size == 0) size = spec.width;
    Norm out{file.vector(tensor + ".weight", size), epsilon, layer_norms, {}};
    if (file.has(tensor + ".bias")) out.bias = file.vector(tensor + ".bias", size);
    return out;
  }
  Norm uniform_norm(int size) const { return {std::vector<float>(size, 1), epsilon, false, {}}; }
  // With as many rows as the tensor has.
  Linear linear(const std::string& tensor, int cols) {
    return file.linear(tensor, file.rows_of(tensor + ".weight"), cols);
  }

  // The side of the square of patches that becomes one row.
  int merge(int usual) {
    const int side = file.count("spatial_merge_size", kLargestMerge,
                                file.count("projector.scale_factor", kLargestMerge, usual));
    spec.merged = side * side;
    return side;
  }

  // A convolution whose stride is its size is a matmul. Qwen's has a kernel for each of two frames, which in
  // a still picture are the same.
  PatchBlock& patches() {
    const size_t side = file.count("patch_size", kLargestPatch), width = spec.width;
    spec.patch_values = static_cast<int>(3 * side * side);
    std::vector<float> sum;
    for (const char* name : {"v.patch_embd.weight", "v.patch_embd.weight.1"}) {
      const Tensor* kernel = gguf_.tensor(name);
      if (kernel == nullptr && !sum.empty()) break;
      if (kernel == nullptr || kernel->shape != std::vector<size_t>{width, 3, side, side} ||
          !kernel->format->runs())
        file.invalid(text("'", name, "' is not a kernel for patches of ", side, " pixels"));
      std::vector<uint8_t> bytes(kernel->bytes);
      kernel->file->read(bytes.data(), kernel->offset, bytes.size());
      std::vector<float> values(width * spec.patch_values);
      dequantize(*kernel->format, values.data(), bytes.data(), values.size());
      sum.resize(values.size());
      std::ranges::transform(sum, values, sum.begin(), std::plus());
    }
    file.skip("v.patch_embd.weight");
    auto& block = add<PatchBlock>();
    block.projection.weight =
        &spec.matrices.emplace_back(float_matrix("v.patch_embd.weight", sum, spec.width));
    if (file.has("v.patch_embd.bias")) block.projection.bias = file.vector("v.patch_embd.bias", spec.width);
    if (has("v.pre_ln")) block.sum_norm = norm("v.pre_ln");
    return block;
  }

  // The first half of a head's pairs goes by one of a patch's coordinates, and the second by the other.
  // `offset` lowers the second half's frequencies, as a fraction of the step between two.
  void rope(double base, bool rows_first, double offset = 0) {
    if (head_size() % 4 != 0) file.invalid("its heads do not divide into pairs for rows and columns");
    const int quarter = head_size() / 4;
    for (const int half : {0, 1}) {
      for (int j = 0; j < quarter; ++j) {
        spec.ropes[0].frequencies.push_back(std::pow(base, -(j + half * offset) / quarter));
        spec.ropes[0].axes.push_back((half == 0) == rows_first ? 1 : 2);
      }
    }
  }

  // Attention without its queries and keys, unless they are fused with its values.
  template <class Kind = AttentionBlock>
  Kind& heads() {
    Kind& block = add<Kind>(norm(layer_name("ln1")));
    Attention& a = block.attention;
    const int width = spec.width;
    a.key_size = a.value_size = head_size(), a.heads = a.kv_heads = width / a.key_size;
    a.scale = 1 / std::sqrt(static_cast<float>(a.key_size));
    a.owner = block.index, a.causal = false, a.split_pairs = true;
    block.wo = file.linear(layer_name("attn_out"), width, width);
    if (has(layer_name("attn_qkv"))) {
      const std::vector<Linear> parts = file.linears(layer_name("attn_qkv"), {width, width, width}, width);
      block.wq = parts[0], block.wk = parts[1], block.wv = parts[2];
    } else {
      block.wv = file.linear(layer_name("attn_v"), width, width);
    }
    return block;
  }
  template <class Kind = AttentionBlock>
  Kind& attention() {
    Kind& block = heads<Kind>();
    if (!block.wq) block.wq = file.linear(layer_name("attn_q"), spec.width, spec.width);
    if (!block.wk) block.wk = file.linear(layer_name("attn_k"), spec.width, spec.width);
    return block;
  }

  // Old files have the names of the up and down matrices swapped.
  template <class Kind = FeedForwardBlock>
  Kind& feed_forward() {
    Kind& block = add<Kind>(norm(layer_name("ln2")));
    std::string up = layer_name("ffn_up"), down = layer_name("ffn_down");
    if (file.cols_of(up + ".weight", kMaxWidth) != spec.width) std::swap(up, down);
    const int hidden = file.cols_of(down + ".weight", kMaxWidth);
    block.activation = activation;
    block.ffn = {file.linear(up, hidden, spec.width), {}, file.linear(down, spec.width, hidden)};
    if (has(layer_name("ffn_gate")))
      block.ffn.up = std::exchange(block.ffn.gate, file.linear(layer_name("ffn_gate"), hidden, spec.width));
    return block;
  }

  ProjectorBlock& projector(Norm pre_norm) {
    auto& block = add<ProjectorBlock>(std::move(pre_norm));
    block.merged = spec.merged;
    return block;
  }
  // Two matrices with a GELU between them, on rows of `cols`.
  void two_layers(ProjectorBlock& block, const std::string& first, const std::string& last, int cols) {
    block.first = linear(first, cols);
    block.last = linear(last, block.first.rows());
  }
  void average(ProjectorBlock& block, float factor = 1) const {
    block.join = ProjectorBlock::kSum;
    block.factors.assign(spec.width, factor / static_cast<float>(spec.merged));
    block.offsets.assign(spec.width, 0);
  }
  int joined_width() const { return spec.merged * spec.width; }

  Loader file;
  VisionSpec& spec;
  int layer = -1;
  float epsilon = 0;
  bool layer_norms = false;
  Activation activation{Activation::kGelu, 0};

 private:
  const Gguf& gguf_;
};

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
