#include "model/engine.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/float_mode.h"
#include "model/architectures.h"

namespace llamacore {
namespace {

void draw(Span& span, Rows logits) {
  const auto guesses = std::span(span.tokens).last(span.outputs - 1);
  size_t right = 0;
  while (true) {
    span.draws->sample({logits[static_cast<int>(right)], static_cast<size_t>(logits.width)});
    if (right == guesses.size() || span.draws->ended() || span.draws->all().back().token != guesses[right])
      break;
    ++right;
  }
  span.sequence->truncate(span.sequence->length() - static_cast<int>(guesses.size() - right));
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
    spec_ = build_spec(file);
  }
  size_t done = 0;
  const auto advance = [&](size_t bytes) { options.progress(done += bytes); };
  placement_ = place(*spec_, gpu_.get(), options.offload, advance);
  if (!placement_.uses_gpu()) gpu_ = nullptr;

  size_t host_bytes = 0;
  for (const Matrix* matrix : placement_.host_matrices) host_bytes += matrix->bytes();
  const HostPlan plan = options.plan(host_bytes);
  budget_ = std::make_shared<Budget>(options.cache_bytes != 0
                                         ? options.cache_bytes
                                         : default_cache_bytes(plan.cache_bytes, options.offload.types));
  if (plan.packed) packed_ = host_->pack(placement_.host_matrices, advance);
  if (plan.packed && options.lock) lock_in_memory(packed_.get(), packed_.get_deleter().bytes);
  mapped_ = files_of(*spec_);
  for (const auto& source : mapped_) {
    if (options.lock) lock_in_memory(source->data(), source->size());
  }
}

Backend& Engine::backend_of(int stage) const {
  return placement_.on_gpu(stage) ? static_cast<Backend&>(*gpu_) : *host_;
}

CacheLayout Engine::cache_layout(CacheTypes types) const {
  CacheLayout layout{types, {}, {}, {}, 0, spec_->sliding_window};
  std::array<std::vector<size_t>, 2> pools;
  for (int stage = 1; const Layer& l : spec_->layers) {
    const bool on_gpu = placement_.on_gpu(stage++);
    PageShape& pages = l.attention.slides ? layout.sliding_pages : layout.pages;
    std::vector<size_t>& pool = pools[l.attention.slides ? 1 : 0];
    if (l.recurrence) {
      layout.offsets.push_back(
          std::exchange(layout.state_bytes, layout.state_bytes + host_->state_bytes(*l.recurrence)));
      continue;
    }
    // An encoder never comes back to a layer, so its layers take the same place in turn.
    const size_t place = !spec_->causal() ? 0 : on_gpu ? pool.size() : pages.host_bytes;
    layout.offsets.push_back(place);
    if (!l.wk) continue;
    const size_t bytes = layer_page_bytes(l.attention, types);
    if (!on_gpu) {
      pages.host_bytes = std::max(pages.host_bytes, place + bytes);
      continue;
    }
    if (const std::string obstacle = gpu_->obstacle(l.attention, types); !obstacle.empty())
      fail<DeviceError>(obstacle, ". Give Model this cache_type, so that it can place its layers for it");
    pool.resize(place + 1);
    pool[place] = std::max(pool[place], bytes);
    pages.device_bytes = std::reduce(pool.begin(), pool.end());
  }
  if (!pools[0].empty()) layout.pages.pool = gpu_->page_pool(pools[0]);
  if (!pools[1].empty()) layout.sliding_pages.pool = gpu_->page_pool(pools[1]);
  return layout;
}

// A long text fills the two memories in a fixed proportion, and the first to run out sets the budget.
size_t Engine::default_cache_bytes(size_t on_host, CacheTypes types) const {
  const CacheLayout layout = cache_layout(types);
  const PageShape& pages = layout.pages.bytes() != 0 ? layout.pages : layout.sliding_pages;
  if (pages.device_bytes == 0) return on_host;
  const size_t by_device = gpu_->free_bytes() / pages.device_bytes;
  if (gpu_->shares_host_memory()) return std::min(on_host, by_device * pages.bytes());
  return pages.bytes() *
         (pages.host_bytes != 0 ? std::min(by_device, on_host / pages.host_bytes) : by_device);
}

Sequence Engine::new_sequence(Window window, CacheTypes types, Lora lora) const {
  if (lora.adapter && lora.adapter->spec != spec_.get())
    fail<std::invalid_argument>("the adapter was loaded for another model");
  return {budget_, cache_layout(types), window, std::move(lora)};
}

// An adapter is small, so each back end in use gets all of it.
std::shared_ptr<Adapter> Engine::load_adapter(const Gguf& file) {
  const FloatMode mode;
  auto adapter = std::make_shared<Adapter>(file, *spec_);
  std::vector<Matrix*> matrices;
  for (Matrix& matrix : adapter->matrices) {
    matrices.push_back(&matrix);
    if (!gpu_) continue;
    if (const std::string obstacle = gpu_->obstacle(Stack{&matrix}); !obstacle.empty())
      fail<DeviceError>("the adapter ", file.path(), " cannot run on the GPU: ", obstacle);
    gpu_->load({Stack{&matrix}});
  }
  adapter->packed = host_->pack(matrices, [](size_t /*bytes*/) {});
  return adapter;
}

void Engine::check_own(const Sequence* sequence) const {
  if (sequence == nullptr || sequence->budget() != budget_.get())
    fail<std::invalid_argument>("the sequence belongs to another model");
}

// Calls visit(back end, attention, its share of the positions).
template <class Visitor>
void Engine::for_layers(const Sequence& sequence, size_t track, Positions positions,
                        const Visitor& visit) const {
  check_own(&sequence);
  const Track& pages = sequence.tracks().at(track);
  const Gap gap = pages.gap();
  const int first = positions.first, count = positions.count;
  if (first < 0 || count < 0 || count > sequence.length() - first ||
      (first < gap.end && first + count > gap.first))
    fail<std::invalid_argument>("the sequence does not hold ", count, " positions from ", first);
  positions.stride = pages.page_bytes() / kPageTokens;
  for (const Layer& l : spec_->layers) {
    if (!l.wk || &sequence.track(l.attention) != &pages) continue;
    visit(backend_of(1 + l.attention.layer), l.attention, positions);
    if (spec_->causal())
      positions.bytes += layer_page_bytes(l.attention, sequence.layout().types) / kPageTokens;
  }
}

void Engine::read_positions(uint8_t* out, const Sequence& sequence, size_t track, int first,
                            int count) const {
  for_layers(
      sequence, track, {first, count, out, 0},
      [&](Backend& backend, const Attention& a, Positions to) { backend.read_positions(to, a, sequence); });
}

void Engine::write_positions(const Sequence& sequence, size_t track, int first, int count,
                             const uint8_t* in) const {
  for_layers(sequence, track, {first, count, const_cast<uint8_t*>(in), 0},
             [&](Backend& backend, const Attention& a, Positions from) {
               backend.write_positions(sequence, a, from);
             });
}

void Engine::check(const Span& span, Output kind) const {
  check_own(span.sequence);
  if (span.tokens.empty() || span.outputs < 0 || span.outputs > std::ssize(span.tokens) ||
      (span.draws != nullptr && (span.outputs == 0 || kind != Output::kLogits))) {
    fail<std::invalid_argument>("a span of ", span.tokens.size(), " tokens cannot have ", span.outputs,
                                " outputs");
  }
  if (!spec_->causal() && span.sequence->length() + std::ssize(span.tokens) > span.sequence->window().size)
    fail<std::invalid_argument>("an encoder's text must fit its window");
  for (const int32_t token : span.tokens) {
    if (token < 0 || token >= spec_->vocab_size)
      fail<std::invalid_argument>("the token id ", token, " is outside the vocabulary of ",
                                  spec_->vocab_size);
  }
}

void Engine::run(float* out, Output kind, std::span<Span> spans, const std::function<void()>& poll,
                 Observations* seen) {
  const FloatMode mode;
  for (const auto& file : mapped_) file->guard_mapping();
  size_t tokens = 0;
  for (const Span& span : spans) tokens += span.tokens.size();
  Batch batch(*spec_, tokens);
  for (const Span& span : spans) {
    span.sequence->reserve(static_cast<int>(span.tokens.size()));
    batch.add(*span.sequence, span.tokens, span.outputs, span.second);
    if (spec_->positions != nullptr && batch.positions.back() >= spec_->positions->rows)
      fail<std::invalid_argument>("the model has only ", spec_->positions->rows, " positions");
  }
  const Rows rows{out, static_cast<int>(batch.output_rows.size()), output_width(*spec_, kind)};
  batch.observed = seen != nullptr;
  std::array<std::optional<ObservedOps>, 2> observed;
  std::vector<Ops*> stages;
  for (int stage = 0; stage < std::ssize(placement_.reasons); ++stage) {
    std::optional<ObservedOps>& watcher = observed[placement_.on_gpu(stage) ? 1 : 0];
    if (seen != nullptr && !watcher) watcher.emplace(backend_of(stage), *seen);
    stages.push_back(watcher ? static_cast<Ops*>(&*watcher) : &backend_of(stage));
  }
  try {
    forward(rows, kind, *spec_, batch, stages, poll);
  } catch (...) {
    if (gpu_) drain(*gpu_);
    throw;
  }
  for (const auto& file : mapped_) file->check_unchanged();
  for (const Span& span : spans) span.sequence->commit(static_cast<int>(span.tokens.size()));

  for (int row = 0; Span& span : spans) {
    if (span.draws != nullptr) draw(span, {rows[row], span.outputs, rows.width});
    row += span.outputs;
  }
}

void Engine::step(float* out, Output kind, std::span<Span> spans, std::chrono::duration<double> duration,
                  const std::function<void()>& poll, Observations* seen) {
  if (output_width(*spec_, kind) == 0) fail<std::invalid_argument>("the model has no output of that kind");
  for (const Span& span : spans) {
    check(span, kind);
    if (std::ranges::count(spans, span.sequence, &Span::sequence) > 1)
      fail<std::invalid_argument>("a sequence can have only one span in a step");
  }
  if (spans.empty()) return;
  const auto start = std::chrono::steady_clock::now();
  const auto goes_on = [](const Span& span) {
    return span.draws != nullptr && span.outputs == 1 && !span.draws->ended() &&
           std::ssize(span.draws->all()) < span.max_draws;
  };
  run(out, kind, spans, poll, seen);
  while (std::ranges::all_of(spans, goes_on) && std::chrono::steady_clock::now() - start < duration) {
    for (Span& span : spans) span.tokens = {span.draws->all().back().token};
    try {
      run(out, kind, spans, poll, seen);
    } catch (const OutOfMemoryError&) {
      return;  // the caller may not want more tokens, and will meet this again if it does
    }
  }
}

}  // namespace llamacore
