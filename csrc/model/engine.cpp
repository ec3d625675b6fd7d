#include "model/engine.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/float_mode.h"
#include "model/architectures.h"

namespace llamacore {

Engine::Engine(const Gguf& file, std::unique_ptr<Backend> backend, const EngineOptions& options,
               const std::function<void(size_t)>& progress)
    : backend_(std::move(backend)) {
  {
    const FloatMode mode;
    spec_ = build_spec(file);
  }
  size_t page_bytes = 0;
  for (Layer& layer : spec_->layers) {
    layer.attention.page_offset = page_bytes;
    page_bytes += backend_->page_bytes(layer.attention);
  }
  cache_ = std::make_shared<Cache>(page_bytes, options.cache_bytes);

  std::vector<std::shared_ptr<const File>> files;
  for (const Matrix& matrix : spec_->matrices) {
    if (std::ranges::find(files, matrix.file) == files.end()) files.push_back(matrix.file);
  }
  if (options.packed) {
    packed_ = backend_->pack(spec_->matrices, progress);
    for (const auto& source : files) source->check_unchanged();
    if (options.lock) lock_in_memory(packed_.get(), packed_.get_deleter().bytes);
    return;
  }
  mapped_ = std::move(files);
  for (const auto& source : mapped_) {
    if (options.lock) lock_in_memory(source->data(), source->size());
  }
}

std::unique_ptr<Sequence> Engine::new_sequence(Window window) const {
  return std::make_unique<Sequence>(cache_, window);
}

void Engine::check(std::span<const Span> spans) const {
  for (const Span& span : spans) {
    if (span.sequence == nullptr || span.sequence->cache() != cache_.get()) {
      fail<std::invalid_argument>("the sequence belongs to another model");
    }
    if (std::ranges::count(spans, span.sequence, &Span::sequence) > 1) {
      fail<std::invalid_argument>("a sequence can have only one span in a step");
    }
    if (span.tokens.empty() || span.outputs < 0 || span.outputs > std::ssize(span.tokens) ||
        (span.sampler != nullptr && span.outputs != 1)) {
      fail<std::invalid_argument>("a span of ", span.tokens.size(), " tokens cannot have ", span.outputs,
                                  " outputs");
    }
    for (const int32_t token : span.tokens) {
      if (token < 0 || token >= spec_->vocab_size) {
        fail<std::invalid_argument>("the token id ", token, " is outside the vocabulary of ",
                                    spec_->vocab_size);
      }
    }
  }
}

void Engine::run(float* logits, std::span<Span> spans, const std::function<void()>& poll,
                 Observations* seen) {
  const FloatMode mode;
  size_t tokens = 0;
  for (const Span& span : spans) tokens += span.tokens.size();
  Batch batch(spec_->rope, tokens);
  for (const Span& span : spans) {
    span.sequence->reserve(static_cast<int>(span.tokens.size()));
    batch.add(*span.sequence, span.tokens, span.outputs);
  }
  const Rows rows{logits, static_cast<int>(batch.output_rows.size()), spec_->vocab_size};
  std::optional<ObservedOps> observed;
  Ops& ops = seen != nullptr ? static_cast<Ops&>(observed.emplace(*backend_, *seen)) : *backend_;
  forward(rows, *spec_, batch, ops, buffers_, poll);
  for (const Span& span : spans) span.sequence->commit(static_cast<int>(span.tokens.size()));

  for (int row = 0; Span& span : spans) {
    if (span.sampler != nullptr) {
      try {
        span.sampled.push_back(span.sampler->sample({rows[row], static_cast<size_t>(rows.width)}));
      } catch (const NonFiniteLogits&) {
        fail<ModelFileError>("the model's logits hold a NaN or an infinity, so its weights are damaged. ",
                             "Download or convert it again");
      }
    }
    row += span.outputs;
  }
}

void Engine::step(float* logits, std::span<Span> spans, std::chrono::duration<double> duration,
                  const std::function<void()>& poll, Observations* seen) {
  check(spans);
  if (spans.empty()) return;
  for (const auto& file : mapped_) file->check_unchanged();
  const auto start = std::chrono::steady_clock::now();
  const auto goes_on = [](const Span& span) {
    return span.sampler != nullptr && std::ssize(span.sampled) < span.max_samples &&
           !span.sampler->ends(span.sampled.back());
  };
  run(logits, spans, poll, seen);
  while (std::ranges::all_of(spans, goes_on) && std::chrono::steady_clock::now() - start < duration) {
    for (Span& span : spans) span.tokens = {span.sampled.back()};
    try {
      run(logits, spans, poll, seen);
    } catch (const OutOfMemoryError&) {
      return;  // the caller may not want more tokens, and will meet this again if it does
    }
  }
}

}  // namespace llamacore
