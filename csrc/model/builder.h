// The parts that families have in common, each read from the file into the spec.
#pragma once

#include <string>

#include "model/loader.h"
#include "model/rope.h"

namespace llamacore {

constexpr int kMaxHeads = 1024;
constexpr int kMaxWidth = 1 << 20;

enum class Norms : uint8_t { kRms, kLayer };
enum class Pairs : uint8_t { kNeighbours, kHalves };
enum class Gate : uint8_t { kNone, kApart, kFused };  // fused into `ffn_up`

// Tensor names are those within the current layer, and whole names before the first and after the last.
class Builder {
 public:
  // Reads the sizes and the embedding.
  Builder(Loader& file, Spec& spec, Norms norms = Norms::kRms);

  // Moves on to the next layer. Null after the last.
  Layer* next_layer();
  int index() const { return index_; }
  std::string name(const std::string& tensor) const { return block_ + tensor; }
  bool has(const std::string& tensor) const { return file_.has(name(tensor) + ".weight"); }

  // As wide as the model, unless `size` is given.
  Norm norm(const std::string& tensor, int size = 0);
  Norm uniform_norm(int size) const { return {std::vector<float>(size, 1), epsilon_, false, {}}; }
  Linear linear(const std::string& tensor, int rows, int cols) {
    return file_.linear(name(tensor), rows, cols);
  }

  // Sets whether the layer slides: all but each `period`th do, or all if that is 0. The file may have another
  // pattern.
  void slide(int period, int default_window);
  // The sizes of the heads, whose keys may have a suffix.
  Attention& heads(const std::string& suffix = "");
  // The heads, the queries, keys and values, fused or not, and the output.
  Attention& attention();
  void query_key_norms();
  void alibi(double max_bias);
  void recurrence();
  void feed_forward(Gate gate = Gate::kApart);
  FeedForward network(const std::string& suffix, int hidden);
  void experts();

  // These follow the layers.
  void rope(Pairs pairs, const RopeDefaults& defaults = {});
  void learned_positions();
  // The form that the family's published models have, unless the file says otherwise.
  void gelu(bool exact = false);
  // The final norm, the logits, and what a reranker has.
  void head();
  void ranking_head();

 private:
  Layer& layer() { return spec_.layers[index_]; }

  Loader& file_;
  Spec& spec_;
  Norms norms_;
  float epsilon_;
  int index_ = -1;
  std::string block_;
};

}  // namespace llamacore
