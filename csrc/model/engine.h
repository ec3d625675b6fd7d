// A loaded model, and the one call that runs it.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "gguf/gguf.h"
#include "model/forward.h"
#include "model/observers.h"
#include "sample/sampler.h"

namespace llamacore {

struct EngineOptions {
  bool packed = true;  // else the file's own pages are used
  bool lock = false;
  size_t cache_bytes = SIZE_MAX;
};

// One sequence's share of a step.
struct Span {
  Sequence* sequence = nullptr;
  std::vector<int32_t> tokens;
  int outputs = 0;  // how many of the last tokens want logits

  // With a sampler, the one output becomes a token, and the step may go on from it.
  Sampler* sampler = nullptr;
  int max_samples = 1;
  std::vector<int32_t> sampled;  // all but the last are then part of the sequence
};

// Not thread-safe: the caller lets one step run at a time.
class Engine {
 public:
  // `progress` gets the bytes of weights loaded so far, and may throw.
  Engine(const Gguf& file, std::unique_ptr<Backend> backend, const EngineOptions& options,
         const std::function<void(size_t)>& progress);

  const Spec& spec() const { return *spec_; }
  const Cache& cache() const { return *cache_; }
  std::unique_ptr<Sequence> new_sequence(Window window) const;

  // Appends each span's tokens to its sequence in one batch. `logits` takes a row for each output, in order.
  // While every span samples and none has ended, the step goes on generating until `duration` has passed.
  // If `poll` throws, each sequence holds just the tokens of the passes that were finished.
  // `seen` may be null.
  void step(float* logits, std::span<Span> spans, std::chrono::duration<double> duration,
            const std::function<void()>& poll, Observations* seen);

 private:
  void check(std::span<const Span> spans) const;
  void run(float* logits, std::span<Span> spans, const std::function<void()>& poll, Observations* seen);

  std::unique_ptr<Spec> spec_;
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<Cache> cache_;
  Memory packed_;
  std::vector<std::shared_ptr<const File>> mapped_;
  Buffers buffers_;
};

}  // namespace llamacore
