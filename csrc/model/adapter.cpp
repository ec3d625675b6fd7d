#include "model/adapter.h"

#include "base/error.h"
#include "model/loader.h"

namespace llamacore {
namespace {

constexpr int kMaxRank = 1 << 14;

void check_kind(const Gguf& file, const Spec& model) {
  if (file.string("general.type") != "adapter" || file.string("adapter.type") != "lora")
    fail<ModelFileError>(file.path(),
                         " is not a LoRA adapter. Give a GGUF file whose adapter.type is 'lora'");
  const std::string_view family = file.string("general.architecture").value_or("unknown");
  if (family != model.architecture) {
    fail<ModelFileError>(file.path(), " is an adapter for the architecture '", family,
                         "', and the model's is '", model.architecture,
                         "'. Use the model that it was trained on");
  }
  if (file.entry("adapter.alora.invocation_tokens") != nullptr)
    fail<UnsupportedModelError>(file.path(), " is an activated LoRA adapter, which llamacore does not run");
}

// Whether the forward pass multiplies by it as a whole.
bool adaptable(const Matrix& matrix, const Spec& model) {
  return &matrix != model.positions && &matrix != model.segments && &matrix != model.layer_inputs.table;
}

}  // namespace

Adapter::Adapter(const Gguf& file, const Spec& model) : spec(&model) {
  check_kind(file, model);
  Loader loader(file, "adapter.lora", matrices);
  const double alpha = loader.number("alpha", 0);
  loader.skip_keys({"task_name", "prompt_prefix"});
  const auto scale = [&](int rank) { return static_cast<float>(alpha == 0 ? 1 : alpha / rank); };
  std::unordered_map<std::string_view, int> all_rows;
  for (const Matrix& matrix : model.matrices) all_rows[matrix.name] += matrix.rows;

  for (const Matrix& matrix : model.matrices) {
    const std::string a = matrix.name + ".lora_a", b = matrix.name + ".lora_b";
    if (!loader.has(a) || !adaptable(matrix, model)) continue;
    const int rank = loader.cols_of(b, kMaxRank);
    if (&matrix != model.embedding) {
      products[&matrix] = {{loader.matrix(a, rank, matrix.cols), {}},
                           {loader.part(b, all_rows[matrix.name], rank, matrix.first_row, matrix.rows), {}},
                           scale(rank)};
      continue;
    }
    embedding = {
        {loader.matrix(a, matrix.rows, rank), {}}, {loader.matrix(b, matrix.cols, rank), {}}, scale(rank)};
    if (model.head.weight != &matrix) continue;
    const std::vector<float> values = loader.vector(b, rank, matrix.cols);
    for (int row = 0; row < rank; ++row) {
      for (size_t i = row; i < values.size(); i += rank) transposed.push_back(values[i]);
    }
    matrices.push_back(
        {b, &format_named("F32"), rank, matrix.cols, reinterpret_cast<uint8_t*>(transposed.data()), nullptr});
    products[&matrix] = {{&matrices.back(), {}}, embedding.a, embedding.scale};
  }
  if (file.tensors().empty()) fail<ModelFileError>(file.path(), " is an adapter without weights");
  for (const Tensor& tensor : file.tensors()) {
    if (tensor.name.ends_with("_norm.weight"))
      loader.skip(tensor.name);  // converters copy them from the base
  }
  loader.check_all_used();
}

}  // namespace llamacore
