#include "load/loader.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace llamacore {
namespace {

// Keys that converters write, and that cannot change a result if no builder reads them.
constexpr auto kHarmlessKeys = std::to_array<std::string_view>(
    {// The tensors' shapes say the same.
     "vocab_size", "feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length",
     "expert_shared_count", "embedding_length_out",
     // These are for the Python package or for images, or describe the file's origin.
     "pooling_type", "classifier.output_labels", "rope.dimension_sections", "tensor_data_layout",
     "rope.scaling.finetuned",
     // The family decides these. The first Qwen 1.5 files claim a parallel residual, which they do not have.
     "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "use_parallel_residual"});
// These are harmless only at the value that switches their feature off, or asks for what the engine does
// anyway.
constexpr auto kHarmlessAtZero = std::to_array<std::string_view>(
    {"attention.clamp_kqv", "attention.max_alibi_bias", "attention.shared_kv_layers",
     "attention.sliding_window", "attention.temperature_scale", "attn_logit_softcapping",
     "final_logit_softcapping", "leading_dense_block_count", "expert_count", "expert_used_count",
     "expert_group_count", "expert_group_used_count", "rope.scaling.yarn_log_multiplier"});
constexpr auto kHarmlessAtOne = std::to_array<std::string_view>(
    {"embedding_scale", "residual_scale", "logit_scale", "expert_group_count", "expert_group_used_count",
     "expert_gating_func", "expert_weights_norm", "expert_weights_scale", "rope.scaling.yarn_ext_factor"});

bool is_harmless(std::string_view name, const Entry& entry) {
  const auto in = [&](const auto& keys) { return std::ranges::count(keys, name) != 0; };
  const auto neutral = [&]<class T>(const T& value) {
    if constexpr (std::is_arithmetic_v<T>)
      return value == T{0} ? in(kHarmlessAtZero) : value == T{1} && in(kHarmlessAtOne);
    return false;
  };
  return in(kHarmlessKeys) ||
         std::ranges::all_of(entry.items, [&](const Scalar& item) { return std::visit(neutral, item); });
}

std::string shape_text(const std::vector<size_t>& shape) {
  std::string out;
  for (const size_t size : shape) out += text(out.empty() ? "" : ", ", size);
  return text("[", out, "]");
}

std::vector<size_t> shape_of(std::initializer_list<int> sizes) { return {sizes.begin(), sizes.end()}; }

// Writers differ in whether they keep a dimension of one.
bool same_shape(std::vector<size_t> a, std::vector<size_t> b) {
  if (a.empty() || a.back() != b.back()) return false;
  std::erase(a, 1), std::erase(b, 1);
  return a == b;
}

}  // namespace

Loader::Loader(const Gguf& file, std::string_view architecture, std::deque<Matrix>& matrices)
    : file_(file), prefix_(text(architecture, ".")), matrices_(matrices) {}

void Loader::invalid(const std::string& cause) const {
  fail<ModelFileError>(file_.path(), " is not a valid model: ", cause, ". Download or convert it again");
}

void Loader::unsupported(const std::string& cause) const {
  fail<UnsupportedModelError>(file_.path(), " ", cause);
}

// Returns the key's whole name.
std::string Loader::use_key(const std::string& key, bool by_layer) const {
  const Entry* entry = file_.entry(prefix_ + key);
  if (entry != nullptr && !by_layer &&
      std::ranges::adjacent_find(entry->items, std::not_equal_to()) != entry->items.end())
    unsupported(text("has several values for '", entry->key, "', and llamacore runs only one"));
  used_keys_.insert(entry);
  return prefix_ + key;
}

void Loader::skip_keys(std::initializer_list<const char*> keys) const {
  for (const Entry& entry : file_.entries()) {
    if (std::ranges::any_of(keys, [&](const char* key) { return entry.key.starts_with(prefix_ + key); }))
      used_keys_.insert(&entry);
  }
}

int Loader::count(const std::string& key, int limit, std::optional<int> otherwise,
                  std::optional<int> layer) const {
  std::optional<int64_t> value = file_.integer(use_key(key, layer.has_value()), layer.value_or(0));
  if (!value) value = otherwise;
  if (!value) invalid(text("the key '", prefix_, key, "' is missing"));
  if (*value < 1 || *value > limit) invalid(text("'", prefix_, key, "' is ", *value, ", not 1 to ", limit));
  return static_cast<int>(*value);
}

std::vector<int64_t> Loader::integers(const std::string& key, int64_t limit) const {
  const std::string name = use_key(key, /*by_layer=*/true);
  std::vector<int64_t> values(has_key(key) ? file_.entry(name)->items.size() : 0);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = file_.integer(name, i).value_or(0);
    if (values[i] < 0 || values[i] > limit)
      invalid(text("'", name, "' holds ", values[i], ", not 0 to ", limit));
  }
  return values;
}

double Loader::number(const std::string& key, std::optional<double> otherwise) const {
  std::optional<double> value = file_.number(use_key(key));
  if (!value) value = otherwise;
  if (!value) invalid(text("the key '", prefix_, key, "' is missing"));
  if (!std::isfinite(*value) || *value < 0) invalid(text("'", prefix_, key, "' is ", *value));
  return *value;
}

bool Loader::flag(const std::string& key, bool otherwise, std::optional<int> layer) const {
  return file_.integer(use_key(key, layer.has_value()), layer.value_or(0)).value_or(otherwise ? 1 : 0) != 0;
}

bool Loader::is_array(const std::string& key) const {
  const Entry* entry = file_.entry(prefix_ + key);
  return entry != nullptr && entry->is_array;
}

std::string_view Loader::string(const std::string& key, std::string_view otherwise) const {
  return file_.string(use_key(key)).value_or(otherwise);
}

const Tensor& Loader::find(const std::string& name) const {
  const Tensor* tensor = file_.tensor(name);
  if (tensor == nullptr) invalid(text("the tensor '", name, "' is missing"));
  return *tensor;
}

int Loader::rows_of(const std::string& tensor, int limit) const {
  const std::vector<size_t>& shape = find(tensor).shape;
  const size_t rows = shape.size() == 2 ? shape[0] : 1;
  if (rows == 0 || rows > static_cast<size_t>(limit))
    invalid(text("'", tensor, "' has the shape ", shape_text(shape)));
  return static_cast<int>(rows);
}

int Loader::cols_of(const std::string& tensor, int limit) const {
  const std::vector<size_t>& shape = find(tensor).shape;
  if (shape.empty() || shape.back() == 0 || shape.back() > static_cast<size_t>(limit))
    invalid(text("'", tensor, "' has the shape ", shape_text(shape)));
  return static_cast<int>(shape.back());
}

const Tensor& Loader::take(const std::string& name, const std::vector<size_t>& shape) {
  const Tensor& tensor = find(name);
  if (!tensor.format->runs()) {
    fail<UnsupportedModelError>("the tensor '", name, "' in ", file_.path(), " has the type ",
                                tensor.format->name, " (", tensor.format->id,
                                "), which llamacore does not run. Get this model as Q4_K_M or Q8_0");
  }
  if (!same_shape(tensor.shape, shape)) {
    invalid(text("'", name, "' has the shape ", shape_text(tensor.shape), ", not ", shape_text(shape)));
  }
  used_.insert(&tensor);
  return tensor;
}

std::vector<float> Loader::vector(const std::string& tensor, int size, int rows) {
  const Tensor& found = take(tensor, rows == 1 ? shape_of({size}) : shape_of({rows, size}));
  std::vector<uint8_t> bytes(found.bytes);
  found.file->read(bytes.data(), found.offset, found.bytes);
  std::vector<float> values(static_cast<size_t>(rows) * size);
  for (size_t row = 0; row < static_cast<size_t>(rows); ++row)
    dequantize(*found.format, &values[row * size], &bytes[row * found.format->bytes(size)], size);
  for (const float value : values) {
    if (!std::isfinite(value)) invalid(text("'", tensor, "' holds a NaN or an infinity"));
  }
  return values;
}

Matrix* Loader::slice(const Tensor& tensor, size_t first_row, int rows) {
  const size_t cols = tensor.shape.back();
  const uint8_t* source = tensor.file->data() + tensor.offset + first_row * tensor.format->bytes(cols);
  return &matrices_.emplace_back(Matrix{tensor.name, tensor.format, rows, static_cast<int>(cols), source,
                                        tensor.file, nullptr, static_cast<int>(first_row)});
}

const Matrix* Loader::part(const std::string& tensor, int all_rows, int cols, int first_row, int rows) {
  return slice(take(tensor, shape_of({all_rows, cols})), first_row, rows);
}

const Matrix* Loader::regrouped(const std::string& tensor, int all_rows, int cols,
                                const std::vector<int>& rows, const std::string& name) {
  const Tensor& whole = take(tensor, shape_of({all_rows, cols}));
  const size_t row_bytes = whole.format->bytes(cols);
  const auto bytes = std::make_shared<std::vector<uint8_t>>(rows.size() * row_bytes);
  for (size_t i = 0; i < rows.size(); ++i)
    whole.file->read(&(*bytes)[i * row_bytes], whole.offset + rows[i] * row_bytes, row_bytes);
  Matrix& matrix = matrices_.emplace_back(
      Matrix{name, whole.format, static_cast<int>(rows.size()), cols, bytes->data(), nullptr});
  matrix.storage = bytes;
  return &matrix;
}

const Matrix* Loader::table(const std::string& tensor, int cols, int rows) {
  matrix(tensor, rows != 0 ? rows : rows_of(tensor), cols);
  matrices_.back().is_table = true;
  return &matrices_.back();
}

const Matrix* Loader::mapped_table(const std::string& tensor, int cols) {
  table(tensor, cols, rows_of(tensor, INT_MAX));
  matrices_.back().stays_mapped = true;
  return &matrices_.back();
}

std::vector<Linear> Loader::linears(const std::string& name, std::initializer_list<int> rows, int cols,
                                    int stack) {
  const int total = std::reduce(rows.begin(), rows.end()), copies = std::max(stack, 1);
  const Tensor& tensor =
      take(name + ".weight", stack > 0 ? shape_of({stack, total, cols}) : shape_of({total, cols}));
  const auto bias = has(name + ".bias") ? vector(name + ".bias", total, copies) : std::vector<float>();
  std::vector<Linear> out;
  size_t first = 0;
  for (int index = 0; index < copies; ++index) {
    for (const int count : rows) {
      Matrix* matrix = slice(tensor, first, count);
      if (stack > 0) matrix->name += text("#", index);
      out.push_back({matrix, {}});
      if (!bias.empty()) out.back().bias.assign(&bias[first], &bias[first] + count);
      first += count;
    }
  }
  return out;
}

void Loader::skip(const std::string& prefix) {
  for (const Tensor& tensor : file_.tensors()) {
    if (tensor.name.starts_with(prefix)) used_.insert(&tensor);
  }
}

void Loader::check_all_used() const {
  const auto refuse = [&](const char* kind, std::string_view name) {
    unsupported(text("has the ", kind, " '", name,
                     "', which llamacore does not know how to apply in this architecture"));
  };
  for (const Tensor& tensor : file_.tensors()) {
    if (!used_.contains(&tensor)) refuse("tensor", tensor.name);
  }
  for (const Entry& entry : file_.entries()) {
    if (entry.key.starts_with(prefix_) && !used_keys_.contains(&entry) &&
        !is_harmless(entry.key.substr(prefix_.size()), entry))
      refuse("key", entry.key);
  }
}

}  // namespace llamacore
