// The blocks that image encoders have in common, each read from the file and appended to the spec.
#pragma once

#include <cmath>
#include <utility>

#include "base/error.h"
#include "load/builder.h"
#include "load/float_matrix.h"
#include "vision/blocks.h"

namespace llamacore::mmproj {

constexpr int kMostLayers = 512, kLargestPatch = 256, kLargestMerge = 16;

// Tensor names are whole, and `layer_name` makes a layer's.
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
  // a still image are the same.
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

}  // namespace llamacore::mmproj
