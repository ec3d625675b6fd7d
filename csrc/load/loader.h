// A builder's view of a file: keys under the architecture's prefix, and tensors of a checked shape.
#pragma once

#include <deque>
#include <initializer_list>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "gguf/gguf.h"
#include "model/operands.h"

namespace llamacore {

class Loader {
 public:
  Loader(const Gguf& file, std::string_view architecture, std::deque<Matrix>& matrices);

  // Reading a key marks it as used. Where `layer` is given, the key may hold a value for each layer.
  // A count from 1 to `limit`.
  int count(const std::string& key, int limit, std::optional<int> otherwise = {},
            std::optional<int> layer = {}) const;
  // 0 if the key is 0 or missing.
  int count_or_none(const std::string& key, int limit) const {
    return flag(key, false) ? count(key, limit) : 0;
  }
  // All values of a list, each from 0 to `limit`. Empty if the key is missing.
  std::vector<int64_t> integers(const std::string& key, int64_t limit) const;
  // A finite number that is not negative.
  double number(const std::string& key, std::optional<double> otherwise = {}) const;
  bool flag(const std::string& key, bool otherwise, std::optional<int> layer = {}) const;
  std::string_view string(const std::string& key, std::string_view otherwise) const;
  bool has_key(const std::string& key) const { return file_.entry(prefix_ + key) != nullptr; }
  bool is_array(const std::string& key) const;
  // Passes over the keys whose names start so, which cannot matter to this model.
  void skip_keys(std::initializer_list<const char*> keys) const;

  bool has(const std::string& tensor) const { return file_.tensor(tensor) != nullptr; }
  int rows_of(const std::string& tensor, int limit = 1 << 24) const;
  int cols_of(const std::string& tensor, int limit) const;
  std::vector<float> vector(const std::string& tensor, int size, int rows = 1);
  const Matrix* matrix(const std::string& tensor, int rows, int cols) {
    return part(tensor, rows, cols, 0, rows);
  }
  // A table of embeddings, with any number of rows unless that is given.
  const Matrix* table(const std::string& tensor, int cols, int rows = 0);
  // One that may be larger than the memory.
  const Matrix* mapped_table(const std::string& tensor, int cols);
  // NAME.weight, with NAME.bias if the file has it.
  Linear linear(const std::string& name, int rows, int cols) { return linears(name, {rows}, cols)[0]; }
  // The same for a fused tensor, cut into consecutive runs of rows.
  // A stack of several, as experts have, gives all runs of the first, then of the second, and so on.
  std::vector<Linear> linears(const std::string& name, std::initializer_list<int> rows, int cols,
                              int stack = 0);
  // Some rows of a matrix.
  const Matrix* part(const std::string& tensor, int all_rows, int cols, int first_row, int rows);
  // A copy of the given rows of a matrix, which is known as `name` from then on.
  const Matrix* regrouped(const std::string& tensor, int all_rows, int cols, const std::vector<int>& rows,
                          const std::string& name);
  // Passes over the tensors whose names start so.
  void skip(const std::string& prefix);

  // Ignoring a tensor, or a key of the architecture, would give fluent nonsense.
  void check_all_used() const;

  [[noreturn]] void invalid(const std::string& cause) const;
  [[noreturn]] void unsupported(const std::string& cause) const;

 private:
  std::string use_key(const std::string& key, bool by_layer = false) const;
  const Tensor& find(const std::string& name) const;
  const Tensor& take(const std::string& name, const std::vector<size_t>& shape);
  Matrix* slice(const Tensor& tensor, size_t first_row, int rows);

  const Gguf& file_;
  std::string prefix_;
  std::deque<Matrix>& matrices_;
  std::unordered_set<const Tensor*> used_;
  mutable std::unordered_set<const Entry*> used_keys_;
};

}  // namespace llamacore
