// A builder's view of a file: keys under the architecture's prefix, and tensors of a checked shape.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "gguf/gguf.h"
#include "model/spec.h"

namespace llamacore {

class Loader {
 public:
  Loader(const Gguf& file, std::string_view architecture, Spec& spec);

  // A count from 1 to `limit`. The key may hold one for each layer.
  int count(const std::string& key, int limit, std::optional<int> otherwise = {}, int layer = 0) const;
  // A finite number that is not negative.
  double number(const std::string& key, std::optional<double> otherwise = {}) const;
  std::string_view string(const std::string& key, std::string_view otherwise) const;

  bool has(const std::string& tensor) const { return file_.tensor(tensor) != nullptr; }
  int rows_of(const std::string& tensor) const;
  std::vector<float> vector(const std::string& tensor, int size);
  const Matrix* matrix(const std::string& tensor, int rows, int cols);
  // NAME.weight, with NAME.bias if the file has it.
  Linear linear(const std::string& name, int rows, int cols);
  // The same for a fused tensor, cut into consecutive runs of rows.
  std::vector<Linear> linears(const std::string& name, std::initializer_list<int> rows, int cols);

  // Ignoring a tensor would give fluent nonsense.
  void check_all_used() const;

  [[noreturn]] void invalid(const std::string& cause) const;

 private:
  const Tensor& find(const std::string& name) const;
  const Tensor& take(const std::string& name, const std::vector<size_t>& shape);
  const Matrix* slice(const Tensor& tensor, int first_row, int rows);

  const Gguf& file_;
  std::string prefix_;
  Spec& spec_;
  std::unordered_set<const Tensor*> used_;
};

}  // namespace llamacore
