#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/float_mode.h"
#include "load/load.h"

namespace llamacore {
namespace {

// Those that the matrices are still read from.
std::vector<std::shared_ptr<const File>> files_of(std::span<Matrix* const> matrices) {
  std::vector<std::shared_ptr<const File>> files;
  for (const Matrix* matrix : matrices) {
    if (matrix->file && std::ranges::find(files, matrix->file) == files.end()) files.push_back(matrix->file);
  }
  return files;
}

bool is_refusal(const std::runtime_error& error) {
  return dynamic_cast<const ModelFileError*>(&error) != nullptr ||
         dynamic_cast<const UnsupportedModelError*>(&error) != nullptr ||
         dynamic_cast<const DeviceError*>(&error) != nullptr;
}

}  // namespace

Engine::Engine(const Gguf& file, std::unique_ptr<Host> host, std::unique_ptr<Accelerator> gpu,
               const EngineOptions& options)
    : host_(std::move(host)), gpu_(std::move(gpu)) {
  std::unique_ptr<DraftSpec> head;
  // A model runs without its head, unless the caller insists on that.
  const auto optionally = [&](const auto& work) {
    try {
      work();
    } catch (const std::runtime_error& error) {
      if (options.needs_draft_head || !is_refusal(error)) throw;
      draft_fault_ = error.what();
    }
  };
  {
    const FloatMode mode;
    spec_ = read_model(file);
    if (options.draft_file != nullptr)
      optionally([&] { head = read_draft_head(*options.draft_file, *spec_); });
  }
  size_t done = 0;
  const auto advance = [&](size_t bytes) { options.progress(done += bytes); };
  placement_ = place(*spec_, gpu_.get(), options.offload, advance);
  if (!placement_.uses_gpu()) gpu_ = nullptr;
  if (head)
    optionally(
        [&] { draft_head_.emplace(std::move(head), network(), options.offload.types, budget_, advance); });

  std::vector<Matrix*> on_host = placement_.host_matrices;
  if (draft_head_) std::ranges::copy(draft_head_->placement().host_matrices, std::back_inserter(on_host));
  const std::vector<Matrix*> chosen = choose_packed(*spec_, on_host, options.packs);
  if (!chosen.empty()) packed_ = host_->pack(chosen, advance);
  if (packed_ && options.lock) lock_in_memory(packed_.get(), packed_.get_deleter().bytes);
  mapped_ = files_of(on_host);
  for (const auto& source : mapped_) {
    if (options.lock && !packed_) lock_in_memory(source->data(), source->size());
  }

  if (options.offload.cache_bytes != 0) {
    budget_->limit = options.offload.cache_bytes;
    return;
  }
  const CacheLayout layout = network().cache_layout(options.offload.types);
  const PageShape& page = layout.pages.bytes() != 0           ? layout.pages
                          : layout.sliding_pages.bytes() != 0 ? layout.sliding_pages
                                                              : layout.state;
  typical_page_ = PageShape{page.host_bytes, page.device_bytes};
  // The budget also counts a text's states on the host, which take nothing from the device.
  if (page.device_bytes != 0)
    most_pages_ = gpu_->free_bytes() / page.device_bytes +
                  ceil_div(Snapshots::kMost * layout.state.host_bytes, page.bytes());
  limit_host_cache(SIZE_MAX);
}

// A long text fills the two memories in a fixed proportion, and the first to run out sets the budget.
void Engine::limit_host_cache(size_t bytes) {
  if (!typical_page_) return;
  const PageShape& page = *typical_page_;
  if (page.device_bytes != 0) {
    const size_t on_host = unified_memory() ? page.bytes() : page.host_bytes;
    bytes = page.bytes() * std::min(most_pages_, on_host != 0 ? bytes / on_host : SIZE_MAX);
  }
  budget_->limit = bytes;
}

Sequence Engine::new_sequence(Window window, CacheTypes types, Lora lora) const {
  if (lora.adapter && lora.adapter->spec != spec_.get())
    fail<std::invalid_argument>("the adapter was loaded for another model");
  return {budget_, network().cache_layout(types), window, std::move(lora)};
}

// An adapter is small, so each back end in use gets all of it.
std::shared_ptr<Adapter> Engine::load_adapter(const Gguf& file) {
  const FloatMode mode;
  std::shared_ptr<Adapter> adapter = read_adapter(file, *spec_);
  std::vector<Matrix*> matrices;
  for (Matrix& matrix : adapter->matrices) {
    matrices.push_back(&matrix);
    if (!gpu_) continue;
    if (const std::optional<Obstacle> obstacle = gpu_->obstacle(Stack{&matrix}))
      fail<DeviceError>("the adapter ", file.path(), " cannot run on the GPU: ", obstacle->reason);
    gpu_->load({Stack{&matrix}});
  }
  adapter->packed = host_->pack(matrices, [](size_t /*bytes*/) {});
  return adapter;
}

void Engine::check_own(const Sequence* sequence) const {
  if (sequence == nullptr || sequence->budget() != budget_.get())
    fail<std::invalid_argument>("the sequence belongs to another model");
}

void Engine::copy_positions(const Sequence& sequence, size_t table, Positions positions,
                            bool to_cache) const {
  check_own(&sequence);
  const PageTable& pages = sequence.page_tables().at(table);
  const Gap gap = pages.gap();
  const int first = positions.first, count = positions.count;
  if (first < 0 || count < 0 || count > sequence.length() - first ||
      (first < gap.end && first + count > gap.first))
    fail<std::invalid_argument>("the sequence does not hold ", count, " positions from ", first);
  positions.stride = pages.token_bytes();
  for (const auto& block : spec_->blocks) {
    const Attention* a = block->kv_cache();
    if (!block->owns_kv_cache() || &sequence.page_table(*a) != &pages) continue;
    const Backend& backend = network().backend_of(block->index);
    to_cache ? backend.write_positions(sequence, *a, positions)
             : backend.read_positions(positions, *a, sequence);
    if (spec_->causal) positions.bytes += layer_page_bytes(*a, sequence.layout().types) / kPageTokens;
  }
}

void Engine::copy_state(const Sequence& sequence, std::span<uint8_t> bytes, bool to_cache) const {
  check_own(&sequence);
  if (bytes.size() != sequence.state_bytes()) fail<std::invalid_argument>("the recurrent state is cut short");
  const Page* state = sequence.states().current();
  for (const auto& block : spec_->blocks) {
    if (state == nullptr || !block->recurrent()) continue;
    const std::span share = bytes.first(block->state_bytes());
    const size_t place = sequence.layout().offsets[block->index];
    if (placement_.on_gpu(block->index)) {
      sequence.layout().state.pool->transfer(place, state->slot(), share, to_cache);
    } else {
      const std::span own(state->data() + place, share.size());
      std::ranges::copy(to_cache ? share : own, (to_cache ? own : share).begin());
    }
    bytes = bytes.subspan(share.size());
  }
}

}  // namespace llamacore
