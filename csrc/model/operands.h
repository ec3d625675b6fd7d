// The weights and settings that a back end's operations take. A Linear or Norm that a model lacks is empty.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/bits.h"
#include "base/buffer.h"
#include "base/platform.h"
#include "model/activation.h"
#include "quant/format.h"

namespace llamacore {

struct Resident;

struct Matrix {
  std::string name;
  const Format* format = nullptr;
  int rows = 0;
  int cols = 0;
  const uint8_t* source = nullptr;   // the rows as GGUF stores them
  std::shared_ptr<const File> file;  // where `source` lies, if in a file
  const uint8_t* packed = nullptr;   // the CPU's own copy, which then replaces the source
  int first_row = 0;                 // within the tensor, of which this may be a part
  bool is_table = false;             // of embeddings, whose rows are looked up
  mutable std::shared_ptr<const Resident> resident = nullptr;     // a GPU's copy
  std::shared_ptr<const std::vector<uint8_t>> storage = nullptr;  // of a `source` that was made while loading
  bool stays_mapped = false;  // a table too large to copy, of which a token reads a few rows
  bool on_demand = false;     // an expert that must likely come from the disk, unless it is packed

  size_t row_bytes() const { return format->bytes(cols); }
  size_t bytes() const { return rows * row_bytes(); }

  // Some rows of the source. A file's are copied into `scratch`, so that its pages stay out of the process.
  const uint8_t* read_rows(int first, int count, Buffer& scratch) const {
    const uint8_t* start = source + first * row_bytes();
    if (!file) return start;
    auto* copy = scratch.get<uint8_t>(count * row_bytes());
    file->read(copy, start - file->data(), count * row_bytes());
    return copy;
  }
};

// Matrices of one shape and format that lie side by side on a device: one of each expert, or just one.
using Stack = std::vector<const Matrix*>;

struct Linear {
  const Matrix* weight = nullptr;
  std::vector<float> bias;

  explicit operator bool() const { return weight != nullptr; }
  int rows() const { return weight != nullptr ? weight->rows : 0; }
};

// Applies to each run of weight.size() numbers: a whole row, or a head.
struct Norm {
  std::vector<float> weight;
  float epsilon = 0;
  bool centered = false;  // LayerNorm, and not RMSNorm
  std::vector<float> bias;
  int groups = 1;  // parts of the run that are normalized apart

  explicit operator bool() const { return !weight.empty(); }

  // Then a GPU can fuse it into the kernel that reads its result.
  bool is_rms_of(int size) const {
    return !centered && bias.empty() && groups == 1 && std::ssize(weight) == size;
  }
};

// Pair j of a head is rotated by position * frequencies[j].
struct Rope {
  std::vector<double> frequencies;
  double magnitude = 1;
  std::vector<double> long_frequencies;  // LongRoPE's, for contexts larger than Spec::short_context
  // M-RoPE: which of a position's three coordinates each pair goes by. Empty if positions have only one.
  std::vector<uint8_t> axes = {};  // NOLINT(*-redundant-member-init): initializers may leave it out
};

constexpr int kMaxHeadSize = 1024;

struct Attention {
  int heads = 0;
  int kv_heads = 0;
  int key_size = 0;
  int value_size = 0;
  float scale = 1;
  int owner = 0;             // the block whose KV cache it reads
  int rope = 0;              // in Spec::ropes
  bool split_pairs = false;  // RoPE pairs the two halves of what it rotates, and not neighbours
  bool slides = false;       // it sees only Spec::sliding_window positions
  bool causal = true;
  float cap = 0;              // a soft cap on the scores
  std::vector<float> slopes;  // of each head: ALiBi's penalty for each position of distance
  std::vector<float> sinks;   // of each head: one more score, which has no value
  Norm q_norm, k_norm;        // of each head, before RoPE
  int reach = 0;              // unless 0, a query that is not causal sees only so many positions on each side
  // A query is also scaled by 1 + temperature ln(1 + floor(position / temperature_length)).
  float temperature = 0;
  int temperature_length = 1;
  // In latent attention the values serve as keys too. A query has `value_size` numbers that multiply the
  // values, and then those that multiply the keys. RoPE and a quantized cache's transform touch only these.
  bool latent = false;
  bool sparse = false;  // a query sees only what the last `select` has picked for it

  int query_size() const { return latent ? value_size + key_size : key_size; }
};

// Picks what each query of sparse attention sees: the best blocks of positions, and the unfinished one.
// A block's key is the mean of its tokens' keys, through a norm and RoPE at its first position. Its score is
// the sum over the query's heads of relu(q k). RoPE pairs the two halves of what it rotates.
//
// The cache has one head of values alone. A block's last position holds its key, and the others their own.
struct Indexer {
  Attention cache;
  int heads = 0;
  int block = 0;   // its positions, which divide a page
  int picked = 0;  // blocks, by each query
  Norm q_norm, k_norm;
  Rope rope;  // the first of Spec::ropes
};

// A causal convolution of each channel on its own, with which every recurrent layer begins.
//
// A layer's state is float32, and alike on every device and in saved contexts. It starts with the
// convolution's tail: its last taps - 1 inputs, oldest first. The heads' matrices follow, if there are any,
// each as strips of kStrip columns. All padding is zeros.
struct Convolution {
  static constexpr int kStrip = 32;
  static constexpr int kMostTaps = 16;

  int taps = 0;
  int owner = 0;              // the block whose recurrent state it updates
  std::vector<float> filter;  // [tap][channel]
  std::vector<float> bias;    // may be empty
  bool silu = true;           // of the result

  size_t tail_floats() const { return round_up<size_t>(filter.size() / taps * (taps - 1), kStrip); }
};

// A convolution without bias, the gated delta rule, and then each head's norm and gate.
// A value head's strips are [key dimension][kStrip].
struct DeltaRule : Convolution {
  int key_heads = 0;
  int value_heads = 0;
  int head_size = 0;
  bool grouped = false;  // value heads that share a key head are neighbours, and not `key_heads` apart
  float epsilon = 0;     // of the L2 norm of queries and keys
  std::vector<float> decay, alpha_bias;
  Norm norm;                                  // an RMS norm
  Activation::Kind gate = Activation::kSilu;  // or kSigmoid

  int channels() const { return (2 * key_heads + value_heads) * head_size; }
  int strips() const { return ceil_div(head_size, kStrip); }  // of one head
  size_t strip_floats() const { return static_cast<size_t>(head_size) * kStrip; }
  size_t state_bytes() const {
    return sizeof(float) * (tail_floats() + strip_floats() * value_heads * strips());
  }
};

// Mamba-2. The convolution gives each head's x, then each group's B, then each group's C. Neighbouring heads
// form a group. With d = softplus(step + step_bias), a head computes S = exp(d decay) S + B (d x)ᵀ and
// y = SᵀC + skip x. The result is norm(y silu(gate)). A head's strips are [state dimension][kStrip].
struct StateSpace : Convolution {
  int heads = 0;
  int head_size = 0;
  int groups = 0;
  int state_size = 0;
  std::vector<float> decay, step_bias, skip;  // of each head
  Norm norm;                                  // an RMS norm of each group, with weights for the whole row

  int inner() const { return heads * head_size; }
  int channels() const { return inner() + 2 * groups * state_size; }
  int strips() const { return ceil_div(head_size, kStrip); }  // of one head
  size_t strip_floats() const { return static_cast<size_t>(state_size) * kStrip; }
  size_t state_bytes() const { return sizeof(float) * (tail_floats() + strip_floats() * heads * strips()); }
};

// down(activation(gate x) * up x), or down(activation(gate x)) without `up`
struct FeedForward {
  Linear gate, up, down;
};

// How a token's experts are picked and weighed. Their weights are the softmax of all of the router's scores,
// or each score's sigmoid. Of two that are equally good, the earlier one is picked.
struct Router {
  bool sigmoid = false;
  bool normalized = true;   // the weights of those that are picked are divided by their sum
  std::vector<float> bias;  // of each expert: added to its weight for the picking alone
  // Neighbouring experts form groups, and only the `used_groups` best groups are picked from. A group's
  // score is the sum of its `group_best` largest biased weights, which is 1 or 2.
  int groups = 1, used_groups = 1, group_best = 2;

  bool is_plain() const { return !sigmoid && normalized && bias.empty() && used_groups == groups; }
};

struct Experts {
  int used = 0;  // by each token
  Router router;
  std::vector<FeedForward> each;
  std::vector<float> scales;  // of each one's output

  // The gate, up and down matrices. The experts may have no `up`.
  std::vector<Stack> stacks() const {
    std::vector<Stack> all;
    for (const auto part : {&FeedForward::gate, &FeedForward::up, &FeedForward::down}) {
      if (!(each[0].*part)) continue;
      Stack& stack = all.emplace_back();
      for (const FeedForward& expert : each) stack.push_back((expert.*part).weight);
    }
    return all;
  }
  // Copying an expert to a GPU takes about as long as the CPU takes for 32 of its tokens. So this is the
  // smallest batch for which it pays to copy them all.
  int streamed_from() const { return (32 * static_cast<int>(each.size()) + used - 1) / used; }
};

}  // namespace llamacore
