// The blocks that families have in common, each read from the file and appended to the spec.
#pragma once

#include "load/loader.h"
#include "model/blocks/attention.h"
#include "model/blocks/embedding.h"
#include "model/blocks/experts.h"
#include "model/blocks/feed_forward.h"
#include "model/blocks/head.h"

namespace llamacore {

constexpr int kMaxHeads = 1024;
constexpr int kMaxWidth = 1 << 20;

enum class Norms : uint8_t { kRms, kLayer };
enum class Pairs : uint8_t { kNeighbours, kHalves };
enum class FfnGate : uint8_t { kNone, kApart, kFused };  // fused into `ffn_up`

struct RopeStyle {
  Pairs pairs = Pairs::kHalves;
  bool sliding_apart = false;  // sliding layers have a RoPE of their own, which is never scaled
  bool yarn_truncate = true;   // the ends of YaRN's ramp are rounded, unless the file says otherwise
};

inline Activation times(double factor) { return {Activation::kScale, static_cast<float>(factor)}; }

// Tensor names are those within the current layer, and whole names before the first and after the last.
class Builder {
 public:
  // Reads the sizes and the embedding.
  Builder(Loader& loader, Spec& model, Norms norms, bool draft_head = false);

  // Moves on to the next layer. False after the last.
  bool next_layer() { return ++layer < spec.layers; }
  std::string name(const std::string& tensor) const;
  bool has(const std::string& tensor) const { return file.has(name(tensor) + ".weight"); }

  // As wide as the model, unless `size` is given.
  Norm norm(const std::string& tensor, int size = 0);
  Norm uniform_norm(int size) const { return {std::vector<float>(size, 1), epsilon_, false, {}}; }
  Linear linear(const std::string& tensor, int rows, int cols) {
    return file.linear(name(tensor), rows, cols);
  }
  FeedForward network(const std::string& suffix, int hidden, bool gated = true);
  // A scale, a clamp or a soft cap, with the key's constant. Nothing if that is 0.
  std::optional<Activation> limit(Activation::Kind kind, const std::string& key, double otherwise = 0) const;

  // These precede the layers. GELU has the form of the family's published models, unless the file has
  // another.
  void learned_positions();
  void gelu(bool exact = false);

  template <class Kind>
  Kind& add(Norm pre_norm = {}) {
    return spec.append<Kind>(layer, std::move(pre_norm));
  }
  // Whether this layer slides: all but the last of each period do (or all but the first), or all if that is
  // 0. The file may have another pattern.
  bool slides(int period = 0, int default_window = 0, bool first_is_full = false);
  // Attention without its matrices. The keys for the sizes of its heads may have a suffix.
  AttentionBlock& heads(Norm pre_norm, bool slides, const std::string& suffix = "");
  // The same with its queries, keys and values, fused or not, and its output.
  AttentionBlock& attention(Norm pre_norm, bool slides = false, bool gated = false);
  void query_key_norms(AttentionBlock& block);
  FeedForwardBlock& feed_forward(Norm pre_norm, FfnGate gate = FfnGate::kApart);
  // The routed experts are as wide as the model, unless `width` is given.
  ExpertsBlock& experts(Norm pre_norm, bool gated = true, int width = 0);
  // How they are picked and weighed, for a family that has keys for it. The arguments are its defaults.
  void routing(ExpertsBlock& block, bool sigmoid, bool normalized);
  // Experts if the file has any.
  Block& dense_or_experts(Norm pre_norm);
  // Adds the expert that every token uses, if the block has experts and the file has that one.
  void shared_expert(Block& block);

  // These follow the layers. A head without logits has only hidden states and a reranker's scores.
  void rope(const RopeStyle& style = {});
  HeadBlock& head(bool logits = true, const std::string& final_norm = "output_norm");
  // After `rope`, an encoder's sliding layers come to see half of the window on each side.
  void symmetric_windows();

  Loader& file;
  Spec& spec;
  const bool drafting;  // it builds the file's draft head, whose layers always have full attention
  int layer = -1;
  Activation activation{Activation::kSilu, 0};  // of the blocks that follow
  EmbeddingBlock& embedding;
  std::vector<AttentionBlock*> attention_blocks;

 private:
  Norms norms_;
  float epsilon_;
};

}  // namespace llamacore
