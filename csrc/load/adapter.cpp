#include "base/error.h"
#include "load/float_matrix.h"
#include "load/load.h"
#include "load/loader.h"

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

// The head multiplies by the embedding's table, so it takes the factors of that table's change in turn.
LowRank tied_change(Adapter& adapter, Loader& loader, const LowRank& embedding) {
  const Matrix& b = *embedding.b.weight;
  const std::vector<float> values = loader.vector(b.name, b.cols, b.rows);
  adapter.matrices.push_back(float_matrix(b.name, transposed(values, b.cols), b.cols));
  return {{&adapter.matrices.back(), {}}, embedding.a, embedding.scale};
}

}  // namespace

std::shared_ptr<Adapter> read_adapter(const Gguf& file, const Spec& model) {
  check_kind(file, model);
  auto adapter = std::make_shared<Adapter>();
  adapter->spec = &model;
  Loader loader(file, "adapter.lora", adapter->matrices);
  loader.skip_keys({"task_name", "prompt_prefix"});
  const double alpha = loader.number("alpha", 0);
  // A head that multiplies by the embedding's table takes that table's change, as merging would give it. In
  // PEFT it has a change of its own, or none.
  const bool tied = loader.flag("tied", true);
  std::unordered_map<std::string_view, int> all_rows;
  for (const Matrix& matrix : model.matrices) all_rows[matrix.name] += matrix.rows;

  for (const auto& block : model.blocks) {
    for (const Stack& stack : block->matrices()) {
      const Matrix& matrix = *stack[0];
      if (matrix.is_table && matrix.name != "token_embd.weight") continue;
      const bool own_head = matrix.is_table && block->layer >= 0 && !tied;
      const std::string name = own_head ? "output.weight" : matrix.name;
      const std::string a = name + ".lora_a", b = name + ".lora_b";
      if (!loader.has(a)) continue;
      const int rank = loader.cols_of(b, kMaxRank);
      const auto scale = static_cast<float>(alpha == 0 ? 1 : alpha / rank);
      if (!matrix.is_table || own_head) {
        adapter->matmuls[&matrix] = {
            {loader.matrix(a, rank, matrix.cols), {}},
            {loader.part(b, all_rows[matrix.name], rank, matrix.first_row, matrix.rows), {}},
            scale};
      } else if (block->layer < 0) {
        adapter->lookups[&matrix] = {
            {loader.matrix(a, matrix.rows, rank), {}}, {loader.matrix(b, matrix.cols, rank), {}}, scale};
      } else {
        adapter->matmuls[&matrix] = tied_change(*adapter, loader, adapter->lookups.at(&matrix));
      }
    }
  }
  if (file.tensors().empty()) fail<ModelFileError>(file.path(), " is an adapter without weights");
  for (const Tensor& tensor : file.tensors()) {
    if (tensor.name.ends_with("_norm.weight"))
      loader.skip(tensor.name);  // converters copy them from the base
  }
  loader.check_all_used();
  return adapter;
}

}  // namespace llamacore
