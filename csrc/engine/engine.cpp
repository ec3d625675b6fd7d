#include "engine/engine.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/float_mode.h"
#include "load/load.h"
#include "model/pass.h"

namespace llamacore {
namespace {

void sample(Span& span, Rows logits) {
  const auto draft = std::span(span.tokens).last(span.outputs - 1);
  size_t accepted = 0;
  for (;; ++accepted) {
    span.samples->sample({logits[static_cast<int>(accepted)], static_cast<size_t>(logits.width)});
    if (accepted == draft.size() || span.samples->ended() ||
        span.samples->all().back().token != draft[accepted])
      break;
  }
  span.sequence->truncate(span.sequence->length() - static_cast<int>(draft.size() - accepted));
}

// Those that its matrices are still read from.
std::vector<std::shared_ptr<const File>> files_of(const Spec& spec) {
  std::vector<std::shared_ptr<const File>> files;
  for (const Matrix& matrix : spec.matrices) {
    if (matrix.file && std::ranges::find(files, matrix.file) == files.end()) files.push_back(matrix.file);
  }
  return files;
}

// Work that is left in a device's queue holds on to the model's memory. Nobody wants its results.
void drain(Ops& device) {
  try {
    device.wait();
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the first exception is the cause
  }
}

}  // namespace

Engine::Engine(const Gguf& file, std::unique_ptr<Host> host, std::unique_ptr<Accelerator> gpu,
               const EngineOptions& options)
    : host_(std::move(host)), gpu_(std::move(gpu)) {
  {
    const FloatMode mode;
    spec_ = read_model(file);
  }
  size_t done = 0;
  const auto advance = [&](size_t bytes) { options.progress(done += bytes); };
  placement_ = place(*spec_, gpu_.get(), options.offload, advance);
  if (!placement_.uses_gpu()) gpu_ = nullptr;

  size_t host_bytes = 0;
  for (const Matrix* matrix : placement_.host_matrices) host_bytes += matrix->bytes();
  if (options.packs(host_bytes)) packed_ = host_->pack(placement_.host_matrices, advance);
  if (packed_ && options.lock) lock_in_memory(packed_.get(), packed_.get_deleter().bytes);
  mapped_ = files_of(*spec_);
  for (const auto& source : mapped_) {
    if (options.lock) lock_in_memory(source->data(), source->size());
  }

  if (options.offload.cache_bytes != 0) {
    budget_->limit = options.offload.cache_bytes;
    return;
  }
  const CacheLayout layout = cache_layout(options.offload.types);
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

Backend& Engine::backend_of(int block) const {
  return placement_.on_gpu(block) ? static_cast<Backend&>(*gpu_) : *host_;
}

CacheLayout Engine::cache_layout(CacheTypes types) const {
  CacheLayout layout{types, std::vector<size_t>(spec_->blocks.size()), {}, {}, {}, spec_->sliding_window};
  std::array<std::vector<size_t>, 2> pools;
  std::vector<size_t> states;
  for (const auto& block : spec_->blocks) {
    size_t& place = layout.offsets[block->index];
    const bool on_gpu = placement_.on_gpu(block->index);
    if (block->recurrent()) {
      place = on_gpu ? states.size() : layout.state.host_bytes;
      (on_gpu ? layout.state.device_bytes : layout.state.host_bytes) += block->state_bytes();
      if (on_gpu) states.push_back(block->state_bytes());
    }
    if (!block->owns_kv_cache()) continue;
    PageShape& pages = block->slides() ? layout.sliding_pages : layout.pages;
    std::vector<size_t>& pool = pools[block->slides() ? 1 : 0];
    // An encoder never comes back to a layer, so its layers take the same place in turn.
    place = !spec_->causal ? 0 : on_gpu ? pool.size() : pages.host_bytes;
    const size_t bytes = layer_page_bytes(*block->kv_cache(), types);
    if (!on_gpu) {
      pages.host_bytes = std::max(pages.host_bytes, place + bytes);
      continue;
    }
    if (const std::optional<Obstacle> obstacle = block->obstacle(*gpu_, types))
      fail<DeviceError>(obstacle->reason,
                        ". Give Model this cache_type, so that it can place its layers for it");
    pool.resize(place + 1);
    pool[place] = std::max(pool[place], bytes);
    pages.device_bytes = std::reduce(pool.begin(), pool.end());
  }
  if (!pools[0].empty()) layout.pages.pool = gpu_->page_pool(pools[0]);
  if (!pools[1].empty()) layout.sliding_pages.pool = gpu_->page_pool(pools[1]);
  if (!states.empty()) layout.state.pool = gpu_->page_pool(states);
  return layout;
}

Sequence Engine::new_sequence(Window window, CacheTypes types, Lora lora) const {
  if (lora.adapter && lora.adapter->spec != spec_.get())
    fail<std::invalid_argument>("the adapter was loaded for another model");
  return {budget_, cache_layout(types), window, std::move(lora)};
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
    const Backend& backend = backend_of(block->index);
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

void Engine::check(const Span& span) const {
  check_own(span.sequence);
  if (spec_->output_widths.at(span.output) == 0)
    fail<std::invalid_argument>("the model has no output of that kind");
  if (span.tokens.empty() || span.outputs < 0 || span.outputs > std::ssize(span.tokens) ||
      (span.samples != nullptr && (span.outputs == 0 || span.output != kLogits))) {
    fail<std::invalid_argument>("a span of ", span.tokens.size(), " tokens cannot have ", span.outputs,
                                " outputs");
  }
  if (!spec_->causal && span.sequence->length() + std::ssize(span.tokens) > span.sequence->window().size)
    fail<std::invalid_argument>("an encoder's text must fit its window");
  for (const int32_t token : span.tokens) {
    if (token < 0 || token >= spec_->vocab_size)
      fail<std::invalid_argument>("the token id ", token, " is outside the vocabulary of ",
                                  spec_->vocab_size);
  }
}

void Engine::run(Results out, std::span<Span> spans, const std::function<void()>& poll, Observations* seen) {
  const FloatMode mode;
  for (const auto& file : mapped_) file->guard_mapping();
  size_t tokens = 0;
  for (const Span& span : spans) tokens += span.tokens.size();
  Batch batch(*spec_, tokens);
  for (const Output kind : {kLogits, kHidden, kScores}) {
    batch.results[kind] = {out[kind], 0, spec_->output_widths[kind]};
    for (const Span& span : spans) {
      if (span.output != kind) continue;
      span.sequence->reserve(static_cast<int>(span.tokens.size()));
      batch.add(*span.sequence, span.tokens, span.outputs, span.second);
      batch.results[kind].count += span.outputs;
      if (batch.positions.back() >= spec_->max_positions)
        fail<std::invalid_argument>("the model has only ", spec_->max_positions, " positions");
    }
  }
  batch.observed = seen != nullptr;
  std::array<Ops*, 2> ops{host_.get(), gpu_.get()};
  std::vector<std::unique_ptr<Ops>> observers;
  for (Ops*& each : ops) {
    if (seen != nullptr && each != nullptr) each = observers.emplace_back(observe(*each, *seen)).get();
  }
  std::vector<Ops*> backends;
  for (const auto& block : spec_->blocks) backends.push_back(ops[placement_.on_gpu(block->index) ? 1 : 0]);
  try {
    Pass(*spec_, batch, backends, *ops[0]).run(poll);
  } catch (...) {
    if (gpu_) drain(*gpu_);
    throw;
  }
  for (const auto& file : mapped_) file->check_unchanged();
  for (const Span& span : spans) span.sequence->commit(static_cast<int>(span.tokens.size()));

  for (float* logits = out[kLogits]; Span& span : spans) {
    const Rows rows{logits, span.outputs, spec_->output_widths[kLogits]};
    if (span.samples != nullptr) sample(span, rows);
    if (span.output == kLogits) logits += rows.size();
  }
}

void Engine::step(Results out, std::span<Span> spans, std::chrono::duration<double> duration,
                  const std::function<void()>& poll, Observations* seen) {
  for (const Span& span : spans) {
    check(span);
    if (std::ranges::count(spans, span.sequence, &Span::sequence) > 1)
      fail<std::invalid_argument>("a sequence can have only one span in a step");
  }
  if (spans.empty()) return;
  const auto start = std::chrono::steady_clock::now();
  const auto goes_on = [](const Span& span) {
    return span.samples != nullptr && span.outputs == 1 && !span.samples->ended() &&
           std::ssize(span.samples->all()) < span.max_samples;
  };
  run(out, spans, poll, seen);
  while (std::ranges::all_of(spans, goes_on) && std::chrono::steady_clock::now() - start < duration) {
    for (Span& span : spans) span.tokens = {span.samples->all().back().token};
    try {
      run(out, spans, poll, seen);
    } catch (const OutOfMemoryError&) {
      return;  // the caller may not want more tokens, and will meet this again if it does
    }
  }
}

}  // namespace llamacore
