// A GGUF model: one file, or all the parts of a split one.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "gguf/part.h"

namespace llamacore {

class Gguf {
 public:
  // Takes any part of a split file.
  explicit Gguf(const std::string& path);

  const std::string& path() const { return first_.file->path(); }
  uint32_t version() const { return first_.version; }
  const std::vector<Entry>& entries() const { return first_.entries; }
  const std::vector<Tensor>& tensors() const { return first_.tensors; }

  // Null or empty if absent. A value of another kind is a ModelFileError.
  const Tensor* tensor(std::string_view name) const;
  const Entry* entry(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;
  std::optional<std::string_view> string(std::string_view key) const;
  // `index` picks from an array. A single value serves for every index.
  std::optional<int64_t> integer(std::string_view key, size_t index = 0) const;

 private:
  void adopt(Part part);
  void join_parts(int64_t count);
  const Scalar* item(std::string_view key, size_t index) const;

  Part first_;  // with the tensors of all parts
  std::unordered_map<std::string_view, const Entry*> entries_;
  std::unordered_map<std::string_view, const Tensor*> tensors_;
};

}  // namespace llamacore
