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
#include "model/placement.h"
#include "sample/sample_stream.h"

namespace llamacore {

struct HostPlan {
  bool packed = true;  // else the file's own pages are used
  size_t cache_bytes = SIZE_MAX;
};

struct EngineOptions {
  Offload offload;
  bool lock = false;
  // The budget for all pages. If 0, it is what the plan allows on the host and what is left on the device.
  size_t cache_bytes = 0;
  // Gets the bytes of the weights that stay on the host.
  std::function<HostPlan(size_t)> plan;
  // Gets the bytes of weights loaded so far. Both may throw.
  std::function<void(size_t)> progress;
};

// One sequence's share of a step.
struct Span {
  Sequence* sequence = nullptr;
  std::vector<int32_t> tokens;
  int outputs = 0;  // how many of the last tokens want results

  // With this, the first output becomes a token. Each further one follows a guess at the token before it,
  // and is drawn from only while the guesses are right. The wrong ones are taken back.
  SampleStream* draws = nullptr;
  int max_draws = 1;  // for a step that goes on, counting those of earlier steps
  int second = 0;     // how many of the last tokens are the second text of a pair
};

// Not thread-safe: the caller lets one step run at a time.
class Engine {
 public:
  // `gpu` may be null.
  Engine(const Gguf& file, std::unique_ptr<Host> host, std::unique_ptr<Accelerator> gpu,
         const EngineOptions& options);

  const Spec& spec() const { return *spec_; }
  const Placement& placement() const { return placement_; }
  const Budget& budget() const { return *budget_; }
  Sequence new_sequence(Window window, CacheTypes types, Lora lora) const;
  std::shared_ptr<Adapter> load_adapter(const Gguf& file);

  // A position's keys and values in one track are its page_bytes() / kPageTokens long. Any thread may call
  // these.
  void read_positions(uint8_t* out, const Sequence& sequence, size_t track, int first, int count) const;
  // Only for a sequence that has just been restored, and shares no page.
  void write_positions(const Sequence& sequence, size_t track, int first, int count, const uint8_t* in) const;

  // Appends each span's tokens to its sequence in one batch. `out` takes a row for each output, in order.
  // While every span draws, and none has guessed or ended, the step goes on generating until `duration` has
  // passed. If `poll` throws, each sequence holds just the tokens of the passes that were finished. `seen`
  // may be null.
  void step(float* out, Output kind, std::span<Span> spans, std::chrono::duration<double> duration,
            const std::function<void()>& poll, Observations* seen);

 private:
  void check_own(const Sequence* sequence) const;
  Backend& backend_of(int stage) const;
  CacheLayout cache_layout(CacheTypes types) const;
  size_t default_cache_bytes(size_t on_host, CacheTypes types) const;
  template <class Visitor>
  void for_layers(const Sequence& sequence, size_t track, Positions positions, const Visitor& visit) const;
  void check(const Span& span, Output kind) const;
  void run(float* out, Output kind, std::span<Span> spans, const std::function<void()>& poll,
           Observations* seen);

  std::unique_ptr<Spec> spec_;
  std::unique_ptr<Host> host_;
  std::unique_ptr<Accelerator> gpu_;  // null unless a stage runs there
  Placement placement_;
  std::shared_ptr<Budget> budget_;
  Memory packed_;
  std::vector<std::shared_ptr<const File>> mapped_;
};

}  // namespace llamacore
