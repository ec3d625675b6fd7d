// A model is a sequence of blocks: the embedding, those of each layer, and the head. A builder (load/) fills
// it in, and the forward pass runs it. Each kind of block is one file in blocks/.
#pragma once

#include <climits>
#include <deque>
#include <optional>

#include "model/backend.h"

namespace llamacore {

class Pass;

// Most blocks compute x = scale(sum_norm(x + post_norm(branch(pre_norm(x))))) on the residual stream x.
// A kind of block supplies the branch.
struct Block {
  Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  // A GPU finds its copy of a bias or a norm by the address, so this must pass on its own, and no copies.
  virtual void forward(Pass& p) const = 0;
  // Placement, loading and adapters all work from this list. Routed experts are not in it, since they may
  // stay on the host while the rest of the block runs on a GPU.
  virtual std::vector<Stack> matrices() const = 0;
  virtual const Experts* routed_experts() const { return nullptr; }
  // Why the GPU cannot run it, apart from its matrices.
  virtual std::optional<Obstacle> obstacle(Accelerator& /*gpu*/, CacheTypes /*types*/) const { return {}; }

  // What it keeps of a sequence: a KV cache, which may be another block's, or a recurrent state.
  virtual const Attention* kv_cache() const { return nullptr; }
  virtual size_t state_bytes() const { return 0; }
  bool recurrent() const { return state_bytes() != 0; }
  bool owns_kv_cache() const { return kv_cache() != nullptr && kv_cache()->owner == index; }
  bool slides() const { return kv_cache() != nullptr && kv_cache()->slides; }

  int index = 0;          // in Spec::blocks
  int layer = 0;          // -1 before the first layer, and Spec::layers after the last
  bool parallel = false;  // its input is the stream as it was before the previous block
  bool replaces = false;  // its result takes the stream's place, and is not added to it
  Norm pre_norm, post_norm, sum_norm;
  std::optional<Activation> scale;

 protected:
  // A stack for each matrix that is there.
  static std::vector<Stack> list(std::initializer_list<const Matrix*> all) {
    std::vector<Stack> stacks;
    for (const Matrix* matrix : all) {
      if (matrix != nullptr) stacks.push_back({matrix});
    }
    return stacks;
  }
};

// What the head can give for a token: logits, the final hidden state, or a reranker's scores.
enum Output : uint8_t { kLogits, kHidden, kScores, kOutputKinds };

struct Spec {
  template <class Kind>
  Kind& append(int layer, Norm pre_norm) {
    Block& block = *blocks.emplace_back(std::make_unique<Kind>());
    block.index = static_cast<int>(blocks.size()) - 1, block.layer = layer;
    block.pre_norm = std::move(pre_norm);
    return static_cast<Kind&>(block);
  }

  // Of the final state, which a draft head reads: the normed stream, or all streams before they are mixed.
  int state_width() const { return streams * width; }

  std::string architecture;
  int layers = 0;
  int width = 0;
  int streams = 1;          // residual ones. If there are several, they lie in Pass::layer_inputs
  double stream_scale = 1;  // the publisher's residual stream is this times the one that a pass holds
  int vocab_size = 0;
  int context_length = 0;
  int max_positions = INT_MAX;  // those of a table of learned positions
  int sliding_window = 0;
  int short_context = INT_MAX;
  bool causal = true;
  std::vector<Rope> ropes;
  int deepstack_layers = 0;  // after each of so many first layers, an image adds further rows to the stream
  std::array<int, kOutputKinds> output_widths{};  // 0 if the model has no such output

  std::vector<std::unique_ptr<Block>> blocks;
  std::deque<Matrix> matrices;  // owns what the blocks point to
};

}  // namespace llamacore
