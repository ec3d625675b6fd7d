// One GGUF file, parsed with every count, length and offset checked against the file's size.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/platform.h"
#include "quant/format.h"

namespace llamacore {

// Strings point into Part::header.
using Scalar = std::variant<uint64_t, int64_t, double, bool, std::string_view>;

struct Entry {
  std::string_view key;
  uint32_t type = 0;  // GGUF's number for the value, or for an array's items
  bool is_array = false;
  std::vector<Scalar> items;  // exactly one unless it is an array
};

struct Tensor {
  std::string name;
  const Format* format = nullptr;
  std::vector<size_t> shape;  // in numpy's order: the row length comes last
  std::shared_ptr<const File> file;
  size_t offset = 0;  // from the start of the file
  size_t bytes = 0;
};

struct Part {
  std::shared_ptr<const File> file;
  std::vector<std::vector<uint8_t>> header;  // a copy, in the chunks in which it was read
  uint32_t version = 0;
  std::vector<Entry> entries;
  std::vector<Tensor> tensors;
};

Part read_part(const std::string& path);

}  // namespace llamacore
