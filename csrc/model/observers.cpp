#include "model/observers.h"

#include <chrono>
#include <set>

namespace llamacore {
namespace {

template <class Work>
void time(Observations& seen, const std::string& name, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  seen.seconds[name] += elapsed.count();
}

// "ffn_up" for "blk.3.ffn_up.weight".
std::string role(const std::string& tensor) {
  const std::string name = tensor.substr(0, tensor.rfind('.'));
  return name.substr(name.rfind('.') + 1);
}

// The parts of a fused tensor share its name, and count once.
template <class Work>
void multiply(Observations& seen, const std::set<std::string>& tensors, Rows in, const Work& work) {
  std::string roles;
  for (const std::string& tensor : tensors) {
    roles += (roles.empty() ? "" : " + ") + role(tensor);
    if (!seen.wants_inputs) continue;
    Observations::Inputs& inputs = seen.inputs[tensor];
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
  time(seen, roles, work);
}

}  // namespace

void ObservedOps::gather(Rows out, const Matrix& table, std::span<const int32_t> rows) {
  time(seen_, "embedding", [&] { inner_.gather(out, table, rows); });
}

void ObservedOps::keep_rows(Rows& rows, std::span<const int32_t> kept) { inner_.keep_rows(rows, kept); }

void ObservedOps::norm(Rows out, const Norm& norm, Rows in) {
  time(seen_, "norm", [&] { inner_.norm(out, norm, in); });
}

void ObservedOps::linear(std::initializer_list<Product> products, Rows in) {
  std::set<std::string> tensors;
  for (const Product& product : products) tensors.insert(product.linear.weight->name);
  multiply(seen_, tensors, in, [&] { inner_.linear(products, in); });
}

void ObservedOps::glu(Rows out, const Linear& gate, const Linear& up, Rows in) {
  multiply(seen_, {gate.weight->name, up.weight->name}, in, [&] { inner_.glu(out, gate, up, in); });
}

void ObservedOps::store(const Attention& attention, std::span<const Slot> slots, Rows keys, Rows values) {
  time(seen_, "cache write", [&] { inner_.store(attention, slots, keys, values); });
}

void ObservedOps::attend(Rows out, const Attention& attention, std::span<const Slot> slots, Rows queries) {
  time(seen_, "attention", [&] { inner_.attend(out, attention, slots, queries); });
}

}  // namespace llamacore
