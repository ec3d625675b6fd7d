#pragma once

#include <array>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "cpu/thread_pool.h"
#include "gpu/device.h"
#include "gpu/kernels/args.h"
#include "gpu/variants.h"
#include "model/backend.h"

namespace llamacore {

// A stack of matrices on a device.
struct Resident {
  std::shared_ptr<DeviceMemory> memory;
  unsigned start;  // in units of 16 bytes
  const TileFormat* tiles;
  float f16_scale;  // as in MatmulWeights
  // Of streamed experts: the bytes that must be copied to `memory` before each use.
  std::shared_ptr<const Memory> streamed = nullptr;
  mutable NextWeights next{};  // only a step uses it
};

// Where the positions are that an indexer has picked for some tokens (kernels/args.h).
struct Picks {
  int block = 0, picked = 0;            // as in Indexer
  int room = 0;                         // of each token
  std::map<const Sequence*, int> rows;  // of each sequence: a token's row, less its position
};

struct GpuOptions {
  enum Sgemm : uint8_t { kNever, kIfFaster, kAlways };

  bool tuned = true;  // kernels may use the device's own instructions
  Sgemm sgemm = kIfFaster;
  int threads = 1;               // for packing weights
  size_t host_spare = SIZE_MAX;  // all that a device with unified memory may add to what it holds
  size_t budget = SIZE_MAX;      // the same for any device
};

// What was tested, and its fault or nothing.
using Check = std::pair<std::string, std::string>;

// Queues each operation on a device. Activations and the KV cache stay there.
class GpuBackend final : public Accelerator {
 public:
  // Kernels are tested against `reference`, which nothing else may use.
  GpuBackend(Device& device, const GpuOptions& options, std::shared_ptr<Backend> reference);

  // gpu_self_test.cpp
  std::optional<Obstacle> obstacle(const Stack& stack) override;
  std::optional<Obstacle> obstacle(const Format& format);
  std::optional<Obstacle> obstacle(const Attention& attention, CacheTypes types) override;
  std::optional<Obstacle> obstacle(const Experts& experts) override;
  std::optional<Obstacle> obstacle(const DeltaRule& net) override;
  std::optional<Obstacle> obstacle(const Convolution& convolution) override;
  std::optional<Obstacle> obstacle(const StateSpace& net) override;
  std::optional<Obstacle> obstacle(const Norm& norm) override;
  bool makes_shortlists() override;
  std::vector<std::string> faults() const override;
  std::string batch_dependence() const override;
  // Every format, and common head sizes with each cache type.
  std::vector<Check> check_all();

  // gpu_weights.cpp
  size_t bytes_for(const Stack& stack) const override;
  bool shares_host_memory() const override { return info_.shares_memory; }
  size_t free_bytes() const override;
  void load(const std::vector<Stack>& stacks) override;
  void gather(Rows out, const Matrix& table, std::span<const int32_t> rows) override;

  // gpu_rows.cpp
  Rows rows(Scratch which, int count, int width) override;
  void upload(Rows out, const float* in) override;
  void download(float* out, Rows in) override;
  void begin() override;
  void pace() override { device_.pace(); }
  void wait() override { device_.wait(); }
  void keep_rows(Rows& rows, std::span<const int32_t> kept) override;
  void copy(Rows out, Rows in, int first) override;
  void repeat(Rows out, Rows in) override;
  void add(Rows out, Rows in) override;
  void apply(Rows rows, Activation activation) override;
  void modulate(Rows rows, Activation activation, Rows by) override;
  void norm(Rows out, const Norm& norm, Rows in) override { normalize(out, norm, in, false, norm.groups); }
  void add_normed(Rows out, const Norm& norm, Rows in) override {
    normalize(out, norm, in, true, norm.groups);
  }
  Rows shortlist(Rows logits, int runs) override;

  // gpu_linear.cpp
  void linear(std::initializer_list<Matmul> matmuls, Input in) override;
  void glu(Rows out, const FeedForward& ffn, Activation activation, Input in) override;

  // gpu_experts.cpp
  void stream(std::span<const Experts* const> all, const std::function<void()>& poll) override;
  bool fetch(const Experts& experts, int tokens) override;
  void route(const Experts& experts, Rows scores) override;
  std::vector<Assignment> assignments() override;
  void expert_glu(Rows out, const Experts& experts, Activation activation, Input in) override;
  void expert_sum(Rows out, const Experts& experts, Rows in, bool add) override;
  void linear_heads(Rows out, std::span<const Linear> heads, Rows in) override;

  // gpu_recurrence.cpp
  void convolve(Rows out, const Convolution& convolution, std::span<const Slot> slots, Rows in) override;
  void scan(Rows out, const StateSpace& net, std::span<const Slot> slots, ScanInputs in) override;
  void delta_rule(Rows out, const DeltaRule& net, std::span<const Slot> slots, DeltaInputs in) override;

  // gpu_pages.cpp
  std::shared_ptr<PagePool> page_pool(const std::vector<size_t>& layer_bytes) override;
  void read_positions(Positions out, const Attention& attention, const Sequence& sequence) const override;
  void write_positions(const Sequence& sequence, const Attention& attention, Positions in) const override;

  // gpu_attention.cpp
  void store(const Attention& attention, std::span<const Slot> slots, Rows keys, Rows values) override;
  void attend(Rows out, const Attention& attention, std::span<const Slot> slots, Rows queries) override {
    attend(out, attention, slots, queries, {}, {});
  }
  void store_and_attend(Rows out, const Attention& attention, std::span<const Slot> slots, Rows queries,
                        Rows keys, Rows values) override;

  // gpu_indexer.cpp
  void select(const Indexer& indexer, std::span<const Slot> slots, Rows queries, Rows keys) override;

 private:
  template <class Variant>
  struct Selected {
    Variant variant;
    Kernel* kernel = nullptr;
    uint64_t bits = 0;  // a hash of its results, which is the same for all variants that round alike
  };
  using MatmulChoice = Selected<MatmulVariant>;
  using AttentionChoice = Selected<AttentionVariant>;
  struct FormatKernels {
    std::array<MatmulChoice, kTokenBuckets> matmuls;
    std::string fault;
  };
  struct HeadKernels {
    std::array<AttentionChoice, 2> attention;  // for few new tokens, and for many
    Kernel *store = nullptr, *queries = nullptr;
    std::string fault;
  };
  struct DeltaKernels {
    Kernel* whole_heads = nullptr;  // for steps with one token of each sequence; may be null
    Kernel *strips = nullptr, *gate = nullptr;
    std::string fault;
  };

  // One matrix, or a stack of them, and where its results go.
  struct Operand {
    Rows out;
    const Matrix* weight;
    DeviceMemory* bias;
    bool add = false;
  };
  struct Routing {
    int kind = ROUTE_NONE;
    int experts = 1;
    int tokens = 0;  // or assignments
    int share = 1;   // this and the next are as in MatmulArgs
    bool listed = false;
  };
  // An input, and the forms of it that have been made so far.
  struct Prepared {
    Input in;
    MatmulVariant::Reads made = MatmulVariant::kAnyInput;  // the form in the scratch buffers
  };
  // The attention kernels' page tables, RoPE tables and tiles, shared by the layers that have the same ones.
  struct AttentionMetadata {
    std::tuple<const Sequence*, int, size_t, bool, int, int, int, const HeadKernels*> key;
    DeviceMemory* memory = nullptr;
    std::array<int, 2> tiles{}, tile_counts{};  // for each of the two kernels
    std::array<int, 2> segments{};              // the most of any tile
    int picks = 0;                              // where it lists the offset of each token's picks
    bool prefixes = false;
  };
  // The recurrent layers' metadata (kernels/args.h).
  struct Spans {
    DeviceMemory* memory = nullptr;
    size_t count = 0;
    int owners = 0;  // as in ConvolveArgs
  };
  enum Temporary : uint8_t {
    kNormed,
    kF16Input,
    kScales,
    kFloats,
    kSecond,
    kChosen,
    kWeights,
    kRoutes,
    kPlaces,
    kExpertRows,
    kHeads,
    kPicks,
    kTemporaries
  };

  template <class Args>
  void launch(Kernel& kernel, size_t groups_x, size_t groups_y, std::initializer_list<DeviceMemory*> buffers,
              const Args& args) {
    if (groups_x * groups_y != 0)
      device_.launch(kernel, groups_x, groups_y, buffers, std::as_bytes(std::span(&args, 1)));
  }
  static unsigned at(Rows rows) { return static_cast<unsigned>(rows.offset); }
  Rows rows_in(DeviceBuffer& buffer, int count, int width);
  Rows temporary(Temporary which, int count, int width) { return rows_in(temporaries_[which], count, width); }
  void transfer(uint8_t* host, DeviceMemory& memory, size_t offset, size_t bytes, bool to_device);
  // Uploads a list, which is valid for this forward pass.
  DeviceMemory* list(std::span<const int32_t> numbers);
  // The same for the list of i / step % period, which is uploaded once in a pass.
  DeviceMemory* counting_list(int count, int step, int period);
  // The device's copy of a norm's weight or a bias, cached by its address. Null if empty.
  DeviceMemory* vector(const std::vector<float>& numbers);
  DeviceMemory* biases(const Experts& experts, Linear FeedForward::* part);
  // The weights may cover several runs, which are each normed on their own.
  void normalize(Rows out, const Norm& norm, Rows in, bool add, int runs);
  void elementwise(Rows out, Rows in, int op, Activation activation = {Activation::kScale, 1},
                   DeviceMemory* list = nullptr);
  void fill(const Stack& stack, std::shared_ptr<DeviceMemory> memory, size_t offset);
  void dequantize_rows(Rows out, const Matrix& table, int first, DeviceMemory* list);

  // `tokens` is how many a matrix usually gets, of `all_tokens` for a stack of experts.
  const MatmulChoice& select_matmul(const Matrix& matrix, int tokens, int all_tokens, int all_rows) const;
  Rows normed(Prepared& prepared);
  void multiply(std::span<const Operand> operands, Prepared& prepared, const Gate* gate,
                const Routing& routing);
  void link_matvec(std::shared_ptr<const Resident> weights, MatmulArgs& args, const MatmulVariant& variant);
  std::array<DeviceMemory*, 2> input_for(const MatmulVariant& variant, Prepared& prepared,
                                         DeviceMemory* routes, MatmulArgs& args);
  void multiply_with_sgemm(const Operand& operand, Rows in);
  void gate(const Operand& gate, const Operand& up, Activation activation, Prepared& prepared,
            const Routing& routing);
  bool uses_sgemm(const Routing& routing) const;
  bool multiplies_each(std::initializer_list<const Matrix*> matrices) const;
  Routing routing(bool from_tokens) const;
  // A matmul's `routes`, and its number of tiles of so many tokens.
  std::pair<DeviceMemory*, int> tile_tokens(const Routing& routing, int tile);

  DeviceMemory* fuse_norm(AttentionArgs& args, const Norm& head_norm, Rows rows, bool possible);
  // Unless `keys` is empty, the kernel stores them and the values too.
  void attend(Rows out, const Attention& attention, std::span<const Slot> slots, Rows queries, Rows keys,
              Rows values);
  void apply_temperature(const Attention& attention, std::span<const Slot> slots, Rows queries);
  const HeadKernels& head_kernels(const Attention& attention, const Slot& slot) const;
  const AttentionMetadata& metadata(const Attention& attention, std::span<const Slot> slots,
                                    const HeadKernels& kernels);
  int count_splits(const AttentionVariant& variant, const AttentionMetadata& meta, int many,
                   const Attention& attention) const;

  void store_block_keys(const Indexer& indexer, std::span<const Slot> slots, DeviceMemory* metadata,
                        const IndexerArgs& args);

  const Spans& spans(std::span<const Slot> slots, bool any_token);
  void convolve(Rows out, const Convolution& convolution, std::span<const Slot> slots, Rows in,
                size_t state_bytes);

  template <class Test>
  std::string self_test(const std::string& what, const Test& test);
  template <class Probe>
  uint64_t check_once(const std::string& name, const Probe& check);
  template <class Test>
  std::optional<Obstacle> operation_fault(const std::string& what, const std::string& options,
                                          const Test& test);
  template <class Variant, class Test>
  Selected<Variant> first_passing(const std::string& what, const std::vector<Variant>& variants,
                                  std::map<std::string, Selected<Variant>>& verdicts, const Test& test);
  FormatKernels test_format(const Format& format);
  HeadKernels test_heads(const Attention& attention, CacheTypes types);
  DeltaKernels test_delta(const DeltaRule& net);
  DeltaKernels compile_delta(const DeltaRule& net, bool whole_heads);
  void note_difference(const std::string& what);
  void choose_sgemm();
  std::optional<Obstacle> row_fault();

  Device& device_;
  DeviceInfo info_;  // without the instructions and memory that the options forbid
  GpuOptions options_;
  std::shared_ptr<Backend> reference_;
  ThreadPool pool_;

  // Other threads add to these while a step runs.
  mutable std::recursive_mutex mutex_;
  std::map<Type, FormatKernels> formats_;
  std::map<HeadShape, HeadKernels> heads_;
  std::map<std::string, DeltaKernels> deltas_;     // by their options
  std::map<std::string, std::string> operations_;  // those with a single kernel: each one's fault, or nothing
  std::string difference_;                         // the first kernels that were seen to round differently
  std::vector<Check> checks_;
  bool short_of_memory_ = false;  // in a check, whose fault may then pass
  std::map<std::vector<size_t>, std::weak_ptr<PagePool>> pools_;
  std::array<std::shared_ptr<PagePool>, 2> latest_pools_;  // so that the next sequence finds them grown
  bool sgemm_ = false, sgemm_chosen_ = false;

  std::array<DeviceBuffer, static_cast<size_t>(Scratch::kCount)> buffers_;
  std::array<DeviceBuffer, kTemporaries> temporaries_;
  std::shared_ptr<uint8_t> staging_;
  std::deque<DeviceBuffer> lists_;
  size_t lists_used_ = 0;
  std::deque<AttentionMetadata> metadata_;
  std::array<Spans, 2> spans_;  // of this pass: with the state after the last token, and after any
  std::map<std::array<int, 3>, DeviceMemory*> counting_lists_;
  Picks picks_;  // of the last `select`
  std::map<const void*, std::shared_ptr<DeviceMemory>> vectors_;
  std::shared_ptr<const Resident> last_matvec_;
  RouteArgs routed_{};
  DeviceMemory* chosen_ = nullptr;  // the expert of each assignment
};

}  // namespace llamacore
