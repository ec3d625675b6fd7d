#include "model/loader.h"

#include <cmath>
#include <numeric>

#include "base/error.h"

namespace llamacore {
namespace {

constexpr size_t kMaxRows = 1 << 24;

std::string shape_text(const std::vector<size_t>& shape) {
  std::string out;
  for (const size_t size : shape) out += text(out.empty() ? "" : ", ", size);
  return text("[", out, "]");
}

}  // namespace

Loader::Loader(const Gguf& file, std::string_view architecture, Spec& spec)
    : file_(file), prefix_(text(architecture, ".")), spec_(spec) {}

void Loader::invalid(const std::string& cause) const {
  fail<ModelFileError>(file_.path(), " is not a valid model: ", cause, ". Download or convert it again");
}

int Loader::count(const std::string& key, int limit, std::optional<int> otherwise, int layer) const {
  std::optional<int64_t> value = file_.integer(prefix_ + key, layer);
  if (!value) value = otherwise;
  if (!value) invalid(text("the key '", prefix_, key, "' is missing"));
  if (*value < 1 || *value > limit) invalid(text("'", prefix_, key, "' is ", *value, ", not 1 to ", limit));
  return static_cast<int>(*value);
}

double Loader::number(const std::string& key, std::optional<double> otherwise) const {
  std::optional<double> value = file_.number(prefix_ + key);
  if (!value) value = otherwise;
  if (!value) invalid(text("the key '", prefix_, key, "' is missing"));
  if (!std::isfinite(*value) || *value < 0) invalid(text("'", prefix_, key, "' is ", *value));
  return *value;
}

std::string_view Loader::string(const std::string& key, std::string_view otherwise) const {
  return file_.string(prefix_ + key).value_or(otherwise);
}

const Tensor& Loader::find(const std::string& name) const {
  const Tensor* tensor = file_.tensor(name);
  if (tensor == nullptr) invalid(text("the tensor '", name, "' is missing"));
  return *tensor;
}

int Loader::rows_of(const std::string& tensor) const {
  const std::vector<size_t>& shape = find(tensor).shape;
  if (shape.size() != 2 || shape[0] == 0 || shape[0] > kMaxRows) {
    invalid(text("'", tensor, "' has the shape ", shape_text(shape)));
  }
  return static_cast<int>(shape[0]);
}

const Tensor& Loader::take(const std::string& name, const std::vector<size_t>& shape) {
  const Tensor& tensor = find(name);
  if (!tensor.format->runs()) {
    fail<UnsupportedModelError>("the tensor '", name, "' in ", file_.path(), " has the type ",
                                tensor.format->name, " (", tensor.format->id,
                                "), which llamacore does not run. Get this model as Q4_K_M or Q8_0");
  }
  if (tensor.shape != shape) {
    invalid(text("'", name, "' has the shape ", shape_text(tensor.shape), ", not ", shape_text(shape)));
  }
  used_.insert(&tensor);
  return tensor;
}

std::vector<float> Loader::vector(const std::string& tensor, int size) {
  const Tensor& found = take(tensor, {static_cast<size_t>(size)});
  std::vector<uint8_t> bytes(found.bytes);
  found.file->read(bytes.data(), found.offset, found.bytes);
  std::vector<float> values(size);
  dequantize(*found.format, values.data(), bytes.data(), size);
  for (const float value : values) {
    if (!std::isfinite(value)) invalid(text("'", tensor, "' holds a NaN or an infinity"));
  }
  return values;
}

const Matrix* Loader::slice(const Tensor& tensor, int first_row, int rows) {
  const size_t cols = tensor.shape[1];
  const uint8_t* source = tensor.file->data() + tensor.offset + first_row * tensor.format->bytes(cols);
  spec_.matrices.push_back({tensor.name, tensor.format, rows, static_cast<int>(cols), source, tensor.file});
  return &spec_.matrices.back();
}

const Matrix* Loader::matrix(const std::string& tensor, int rows, int cols) {
  return slice(take(tensor, {static_cast<size_t>(rows), static_cast<size_t>(cols)}), 0, rows);
}

Linear Loader::linear(const std::string& name, int rows, int cols) {
  return std::move(linears(name, {rows}, cols).front());
}

std::vector<Linear> Loader::linears(const std::string& name, std::initializer_list<int> rows, int cols) {
  const int total = std::reduce(rows.begin(), rows.end());
  const Tensor& tensor = take(name + ".weight", {static_cast<size_t>(total), static_cast<size_t>(cols)});
  const std::vector<float> bias = has(name + ".bias") ? vector(name + ".bias", total) : std::vector<float>();
  std::vector<Linear> out;
  int first = 0;
  for (const int count : rows) {
    out.push_back({slice(tensor, first, count), {}});
    if (!bias.empty()) out.back().bias.assign(bias.begin() + first, bias.begin() + first + count);
    first += count;
  }
  return out;
}

void Loader::check_all_used() const {
  for (const Tensor& tensor : file_.tensors()) {
    if (!used_.contains(&tensor)) {
      fail<UnsupportedModelError>(file_.path(), " has the tensor '", tensor.name,
                                  "', which llamacore does not know how to apply in this architecture");
    }
  }
}

}  // namespace llamacore
