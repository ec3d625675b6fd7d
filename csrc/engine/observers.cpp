#include "engine/observers.h"

#include <chrono>

namespace llamacore {
namespace {

// "ffn_up" for "blk.3.ffn_up.weight".
std::string role(const std::string& tensor) {
  const std::string name = tensor.substr(0, tensor.rfind('.'));
  return name.substr(name.rfind('.') + 1);
}

// The parts of a fused tensor share its name, and count once.
std::set<std::string> tensors_of(const FeedForward& ffn) {
  return {ffn.gate.weight->name, (ffn.up ? ffn.up : ffn.gate).weight->name};
}

std::string roles(const std::set<std::string>& tensors) {
  std::string out;
  for (const std::string& tensor : tensors) out += (out.empty() ? "" : " + ") + role(tensor);
  return out;
}

void catch_inputs(Trap& trap, std::set<std::string> matrices, Rows in, int first_token) {
  std::erase_if(matrices, [&](const std::string& name) { return !trap.wanted.contains(tensor_of(name)); });
  if (matrices.empty()) return;
  Trap::Input& input = trap.inputs[matrices];
  if (input.rows.empty()) input.has_opening = in.count > 0 && first_token == 0;
  input.rows.insert(input.rows.end(), in.data, in.data + in.size());
}

class ObservedOps final : public Ops {
  template <class Work>
  void time(const std::string& name, const Work& work) {
    if (seen_.trap != nullptr && !seen_.trap->inputs.empty()) throw Trap::Sprung();
    const auto start = std::chrono::steady_clock::now();
    work();
    inner_.wait();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seen_.seconds[name] += elapsed.count();
  }

  Rows on_the_host(Rows rows) {
    if (rows.memory == nullptr) return rows;
    copy_.resize(rows.size());
    inner_.download(copy_.data(), rows);
    return {copy_.data(), rows.count, rows.width};
  }

  void note_inputs(const std::set<std::string>& tensors, Rows in, int first_token = 0) {
    if (!seen_.wants_inputs) return;
    in = on_the_host(in);
    if (seen_.trap != nullptr) return catch_inputs(*seen_.trap, tensors, in, first_token);
    for (const std::string& tensor : tensors) {
      Observations::Inputs& inputs = seen_.inputs[tensor];
      inputs.sums.resize(in.width);
      inputs.squares.resize(in.width);
      inputs.count += in.count;
      for (int token = 0; token < in.count; ++token) {
        for (int i = 0; i < in.width; ++i) {
          const double x = in[token][i];
          inputs.sums[i] += x, inputs.squares[i] += x * x;
        }
      }
    }
  }

  Ops& inner_;
  Observations& seen_;
  std::vector<float> copy_;

 public:
  ObservedOps(Ops& inner, Observations& seen) : inner_(inner), seen_(seen) {}

  Rows rows(Scratch which, int count, int width) override { return inner_.rows(which, count, width); }
  bool on_host() const override { return inner_.on_host(); }
  void begin() override { inner_.begin(); }
  std::vector<Assignment> assignments() override { return inner_.assignments(); }
  void upload(Rows out, const float* in) override {
    time("transfers", [&] { inner_.upload(out, in); });
  }
  void download(float* out, Rows in) override {
    time("transfers", [&] { inner_.download(out, in); });
  }
  void gather(Rows out, const Matrix& table, std::span<const int32_t> rows) override {
    time("embedding", [&] { inner_.gather(out, table, rows); });
  }
  void keep_rows(Rows& rows, std::span<const int32_t> kept) override { inner_.keep_rows(rows, kept); }

  void copy(Rows out, Rows in, int first) override {
    time("element-wise", [&] { inner_.copy(out, in, first); });
  }
  void add(Rows out, Rows in) override {
    time("element-wise", [&] { inner_.add(out, in); });
  }
  void apply(Rows rows, Activation activation) override {
    time("element-wise", [&] { inner_.apply(rows, activation); });
  }
  void modulate(Rows rows, Activation activation, Rows by) override {
    time("element-wise", [&] { inner_.modulate(rows, activation, by); });
  }
  void norm(Rows out, const Norm& norm, Rows in) override {
    time("norm", [&] { inner_.norm(out, norm, in); });
  }
  void linear(std::initializer_list<Matmul> matmuls, Input in) override {
    std::set<std::string> tensors;
    for (const Matmul& matmul : matmuls) {
      if (matmul.linear) tensors.insert(matmul.linear.weight->name);
    }
    note_inputs(tensors, in.rows);
    if (seen_.trap != nullptr && matmuls.begin()->add && seen_.trap->inputs.contains(tensors))
      seen_.trap->inputs[tensors].added_bias = matmuls.begin()->linear.bias;
    time(roles(tensors), [&] { inner_.linear(matmuls, in); });
  }
  void linear_heads(Rows out, std::span<const Linear> heads, Rows in) override {
    // Heads that are no stack in the file were rearranged while loading, and their columns are not its.
    if (seen_.wants_inputs && heads[0].weight->name.ends_with("#0")) {
      const Rows all = on_the_host(in).reshaped(in.width / static_cast<int>(heads.size()));
      for (int i = 0; i < all.count; ++i) {
        const Matrix& matrix = *heads[i % heads.size()].weight;
        note_inputs({matrix.name}, {all[i], 1, matrix.cols});
      }
    }
    time(role(heads[0].weight->name), [&] { inner_.linear_heads(out, heads, in); });
  }
  void glu(Rows out, const FeedForward& ffn, Activation activation, Input in) override {
    note_inputs(tensors_of(ffn), in.rows);
    time(roles(tensors_of(ffn)), [&] {
      Trap* trap = seen_.trap;
      if (trap != nullptr && trap->kept.contains(&ffn)) return inner_.upload(out, trap->kept[&ffn].data());
      inner_.glu(out, ffn, activation, in);
      if (trap != nullptr) trap->kept[&ffn].assign(out.data, out.data + out.size());
    });
  }
  bool fetch(const Experts& experts, int tokens) override {
    bool runs = false;
    const auto work = [&] { runs = inner_.fetch(experts, tokens); };
    on_host() ? work() : time("transfers", work);
    return runs;
  }
  void route(const Experts& experts, Rows scores) override {
    time("routing", [&] { inner_.route(experts, scores); });
  }

  // An expert that gets no token is noted too, with a count of 0.
  void expert_glu(Rows out, const Experts& experts, Activation activation, Input in) override {
    if (seen_.wants_inputs) {
      const Rows all = on_the_host(in.rows);
      for (const FeedForward& expert : experts.each) note_inputs(tensors_of(expert), all.part(0, 0));
      for (const Assignment assignment : assignments())
        note_inputs(tensors_of(experts.each[assignment.expert]),
                    all.part(assignment.token, assignment.token + 1), assignment.token);
    }
    time(roles(tensors_of(experts.each[0])), [&] { inner_.expert_glu(out, experts, activation, in); });
  }
  void expert_sum(Rows out, const Experts& experts, Rows in, bool add) override {
    if (seen_.wants_inputs) {
      const Rows all = on_the_host(in);
      for (const FeedForward& expert : experts.each) note_inputs({expert.down.weight->name}, all.part(0, 0));
      for (int row = 0; const Assignment assignment : assignments()) {
        note_inputs({experts.each[assignment.expert].down.weight->name}, all.part(row, row + 1),
                    assignment.token);
        ++row;
      }
    }
    time(role(experts.each[0].down.weight->name), [&] { inner_.expert_sum(out, experts, in, add); });
  }
  void repeat(Rows out, Rows in) override {
    time("other", [&] { inner_.repeat(out, in); });
  }
  void select(const Indexer& indexer, std::span<const Slot> slots, Rows queries, Rows keys) override {
    time("attention", [&] { inner_.select(indexer, slots, queries, keys); });
  }
  void convolve(Rows out, const Convolution& convolution, std::span<const Slot> slots, Rows in) override {
    time("recurrence", [&] { inner_.convolve(out, convolution, slots, in); });
  }
  void scan(Rows out, const StateSpace& net, std::span<const Slot> slots, ScanInputs in) override {
    time("recurrence", [&] { inner_.scan(out, net, slots, in); });
  }
  void delta_rule(Rows out, const DeltaRule& net, std::span<const Slot> slots, DeltaInputs in) override {
    time("recurrence", [&] { inner_.delta_rule(out, net, slots, in); });
  }
  void store(const Attention& attention, std::span<const Slot> slots, Rows keys, Rows values) override {
    time("cache write", [&] { inner_.store(attention, slots, keys, values); });
  }
  void attend(Rows out, const Attention& attention, std::span<const Slot> slots, Rows queries) override {
    time("attention", [&] { inner_.attend(out, attention, slots, queries); });
  }
};

}  // namespace

std::unique_ptr<Ops> observe(Ops& inner, Observations& seen) {
  return std::make_unique<ObservedOps>(inner, seen);
}

}  // namespace llamacore
