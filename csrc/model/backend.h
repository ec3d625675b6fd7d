// The coarse operations that a device provides to the forward pass. Outputs come first.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

#include "kv/sequence.h"
#include "model/operands.h"

namespace llamacore {

class DeviceMemory;

// Activations, a row for each token. They lie in the host's memory or in a device's.
struct Rows {
  float* data = nullptr;
  int count = 0;
  int width = 0;
  DeviceMemory* memory = nullptr;
  size_t offset = 0;  // in `memory`, in floats

  size_t size() const { return static_cast<size_t>(count) * width; }
  float* operator[](int row) const { return data + static_cast<size_t>(row) * width; }
  Rows part(int first, int end) const {
    if (memory == nullptr) return {(*this)[first], end - first, width};
    return {nullptr, end - first, width, memory, offset + static_cast<size_t>(first) * width};
  }
  // The same numbers, in rows of another width.
  Rows reshaped(int length) const {
    return {data, static_cast<int>(size() / length), length, memory, offset};
  }
};

// The scratch buffers that a back end keeps for activations. Blocks may use all but kX, which is the residual
// stream, kH, which is its normed form, and kInputs, which holds Pass::layer_inputs.
enum class Scratch : uint8_t {
  kX,
  kH,
  kQ,
  kK,
  kV,
  kA,
  kF,
  kY,
  kZ,
  kGate,
  kUp,
  kRank,
  kInputs,
  kResults,
  kCount
};

// A matmul's input: rows, through a norm if there is one. A GPU saves a launch by doing both at once.
struct Input {
  Input(Rows in) : rows(in) {}
  Input(const Norm& through, Rows in) : rows(in), norm(through ? &through : nullptr) {}

  Rows rows;
  const Norm* norm = nullptr;
};

struct Matmul {
  Rows out;
  const Linear& linear;
  bool add = false;  // to what `out` holds
};

// For each of Spec::ropes: the cosine and sine of each pair's angle at one position, side by side.
using RopeTables = std::array<std::span<const float>, 2>;

// Where a row's token stands.
struct Slot {
  const Sequence* sequence = nullptr;
  int position = 0;
  int end = 0;  // of the sequence, with this pass's tokens
  RopeTables rope;
  // After a context shift, the kept prefix is no longer next to the window. RoPE depends only on relative
  // position, so for that prefix the query is rotated as if it stood at the window's end.
  RopeTables prefix_rope;
  // The end of its image, if it sees all of that: in layers of full attention, and in sliding layers.
  std::array<int, 2> image_ends{};

  // The end of the positions that its query may see.
  int seen_end(const Attention& a) const {
    return a.causal ? std::max(position + 1, image_ends[a.slides ? 1 : 0]) : end;
  }
  // Where recurrent layers leave their state after this token, or null if nobody wants it.
  const Page* state_after() const { return sequence->states().next(end - 1 - position); }
  // After a context shift, a query counts as standing at the window's end.
  float query_scale(const Attention& a) const {
    if (a.temperature == 0) return a.scale;
    const int periods = std::min(position, sequence->window().size - 1) / a.temperature_length;
    return a.scale * static_cast<float>(1 + a.temperature * std::log1p(periods));
  }
  bool meets_prefix(const Attention& attention) const {
    const Window window = sequence->page_table(attention).window();
    return window.keep > 0 && window.shifted(position);
  }
};

// A token that is routed to an expert. The experts' activations have a row for each assignment.
struct Assignment {
  int expert, token;
};

// A delta net's projections. The operation may overwrite them.
struct DeltaInputs {
  Rows qkv, gate, beta, alpha;
};

// Likewise for Mamba-2. `mixed` goes through the convolution.
struct ScanInputs {
  Rows mixed, gate, step;
};

class Ops {
 public:
  Ops() = default;
  Ops(const Ops&) = delete;
  Ops& operator=(const Ops&) = delete;
  virtual ~Ops() = default;

  // Good until the buffer is asked for more.
  virtual Rows rows(Scratch which, int count, int width) = 0;
  virtual bool on_host() const { return true; }
  virtual void upload(Rows out, const float* in) = 0;
  virtual void download(float* out, Rows in) = 0;

  // A GPU queues its work. `begin` starts a pass, `pace` waits for the work before the previous call of it,
  // and `wait` for all.
  virtual void begin() {}
  virtual void pace() {}
  virtual void wait() {}

  virtual void gather(Rows out, const Matrix& table, std::span<const int32_t> rows) = 0;
  // Moves the given rows, in rising order, to the front.
  virtual void keep_rows(Rows& rows, std::span<const int32_t> kept) = 0;
  // Copies the columns from `first` on.
  virtual void copy(Rows out, Rows in, int first) = 0;
  // Copies each row of `in` to as many consecutive rows of `out` as fill it.
  virtual void repeat(Rows out, Rows in) = 0;
  virtual void add(Rows out, Rows in) = 0;
  virtual void apply(Rows rows, Activation activation) = 0;
  // rows *= activation(by), where `by` has the same width or one column.
  virtual void modulate(Rows rows, Activation activation, Rows by) = 0;
  // `out` may be `in`.
  virtual void norm(Rows out, const Norm& norm, Rows in) = 0;
  // out += norm(in). It may overwrite `in`.
  virtual void add_normed(Rows out, const Norm& through, Rows in) {
    norm(in, through, in);
    add(out, in);
  }
  // So many of the best runs of each row, as Shortlist reads them. Only for a GPU that `makes_shortlists`.
  virtual Rows shortlist(Rows logits, int /*runs*/) { return logits; }
  // Several matrices on one input. Empty ones are passed over.
  virtual void linear(std::initializer_list<Matmul> matmuls, Input in) = 0;
  // Cuts the rows of `in` and `out` into a head for each matrix, which multiplies the start of its own head.
  // The rest of the head is copied after the product. The matrices have no biases.
  virtual void linear_heads(Rows out, std::span<const Linear> heads, Rows in) = 0;
  // activation(gate in), times (up in) if there is one.
  virtual void glu(Rows out, const FeedForward& ffn, Activation activation, Input in) = 0;
  // Returns whether this back end runs these experts for so many tokens. A GPU may first copy their weights.
  virtual bool fetch(const Experts& /*experts*/, int /*tokens*/) { return true; }
  // Picks each token's best experts, and weighs them. The next three go by that choice.
  virtual void route(const Experts& experts, Rows scores) = 0;
  virtual std::vector<Assignment> assignments() = 0;
  // `glu` for each assignment.
  virtual void expert_glu(Rows out, const Experts& experts, Activation activation, Input in) = 0;
  // For each token, the weighted sum of `down` over its assignments. It may be added to `out`.
  virtual void expert_sum(Rows out, const Experts& experts, Rows in, bool add) = 0;
  // These three start from each sequence's current state, and write each slot's `state_after`.
  virtual void convolve(Rows out, const Convolution& convolution, std::span<const Slot> slots, Rows in) = 0;
  virtual void scan(Rows out, const StateSpace& net, std::span<const Slot> slots, ScanInputs in) = 0;
  virtual void delta_rule(Rows out, const DeltaRule& net, std::span<const Slot> slots, DeltaInputs in) = 0;
  // Applies their norm and RoPE to the keys, and writes them and the values to their slots' pages.
  virtual void store(const Attention& attention, std::span<const Slot> slots, Rows keys, Rows values) = 0;
  // Stores the indexer's keys, and picks the positions for each slot's query. It overwrites its inputs.
  virtual void select(const Indexer& indexer, std::span<const Slot> slots, Rows queries, Rows keys) = 0;
  // softmax(scale RoPE(q) Kᵀ) V, over each slot's window in the cache. Both may overwrite their inputs.
  virtual void attend(Rows out, const Attention& attention, std::span<const Slot> slots, Rows queries) = 0;
  virtual void store_and_attend(Rows out, const Attention& attention, std::span<const Slot> slots,
                                Rows queries, Rows keys, Rows values) {
    store(attention, slots, keys, values);
    attend(out, attention, slots, queries);
  }
};

// Some consecutive positions of one layer, in the form that saved contexts have on every device
// (docs/saved-contexts.md).
struct Positions {
  int first, count;
  uint8_t* bytes;
  size_t stride;  // from one position's bytes to the next's
};

// A device: its operations, and the layout of its cache.
class Backend : public Ops {
 public:
  virtual void read_positions(Positions out, const Attention& attention, const Sequence& sequence) const = 0;
  virtual void write_positions(const Sequence& sequence, const Attention& attention, Positions in) const = 0;
};

// The back end that can run everything.
class Host : public Backend {
 public:
  // Copies the matrices into its own layout. Returns the memory that they then point to.
  // `progress` gets the bytes of each, and may throw.
  virtual Memory pack(std::span<Matrix* const> matrices, const std::function<void(size_t)>& progress) = 0;
  // Calls work(i) for each i below `count`, on its threads.
  virtual void in_parallel(int count, const std::function<void(int)>& work) = 0;
};

// What keeps a block off the GPU.
struct Obstacle {
  enum Kind : uint8_t { kNotAsked, kNoMemory, kFaultyKernel };
  Kind kind;
  std::string reason;  // for the user
};

// A back end with memory of its own.
class Accelerator : public Backend {
 public:
  bool on_host() const override { return false; }

  // Each compiles and tests the kernels for something, and returns why it cannot run here, if it cannot.
  virtual std::optional<Obstacle> obstacle(const Stack& stack) = 0;
  virtual std::optional<Obstacle> obstacle(const Attention& attention, CacheTypes types) = 0;
  virtual std::optional<Obstacle> obstacle(const Experts& experts) = 0;
  virtual std::optional<Obstacle> obstacle(const DeltaRule& net) = 0;
  virtual std::optional<Obstacle> obstacle(const Convolution& convolution) = 0;
  virtual std::optional<Obstacle> obstacle(const StateSpace& net) = 0;
  virtual std::optional<Obstacle> obstacle(const Norm& norm) = 0;  // for one with groups
  virtual bool makes_shortlists() = 0;
  // The kernels that failed so far, whether or not another took their place.
  virtual std::vector<std::string> faults() const = 0;
  // Why a token's last bits depend on the rest of its batch, with the kernels chosen so far. Empty if they do
  // not.
  virtual std::string batch_dependence() const = 0;

  virtual size_t bytes_for(const Stack& stack) const = 0;
  // Whether what it takes is taken from the host.
  virtual bool shares_host_memory() const = 0;
  // What is left for weights and pages.
  virtual size_t free_bytes() const = 0;
  // Makes each matrix `resident`. They may share memory, which goes with the last. Throws OutOfMemoryError.
  virtual void load(const std::vector<Stack>& stacks) = 0;
  // Keeps these experts in the host's memory in the device's layout, for `fetch` to copy into buffers that
  // they all share. `poll` may throw.
  virtual void stream(std::span<const Experts* const> all, const std::function<void()>& poll) = 0;
  // For pages or states in which each layer takes so many bytes.
  virtual std::shared_ptr<PagePool> page_pool(const std::vector<size_t>& layer_bytes) = 0;
};

}  // namespace llamacore
