// A loaded model, and the one call that runs it.
#pragma once

#include <chrono>

#include "engine/draft_head.h"
#include "engine/draft_policy.h"
#include "engine/packing.h"
#include "gguf/gguf.h"
#include "model/adapter.h"
#include "sample/sample_stream.h"

namespace llamacore {

struct EngineOptions {
  // Without `cache_bytes`, the pages' budget follows from `limit_host_cache` and what is left on the device.
  Offload offload;
  bool lock = false;
  PackingPolicy packs;  // with `lock`, it must pack all or nothing
  // Gets the bytes of weights loaded so far. Both may throw.
  std::function<void(size_t)> progress;
  const Gguf* draft_file = nullptr;  // holds the draft head, and may be the model's own
  bool needs_draft_head = false;     // otherwise a head that cannot run is left out
};

// One sequence's share of a step.
struct Span {
  Sequence* sequence = nullptr;
  std::vector<int32_t> tokens;
  int outputs = 0;  // how many of the last tokens want results

  // With this, a token is sampled from the first output. Each further output follows a draft token, and is
  // sampled from only while the draft agrees with the samples. Rejected draft tokens leave the sequence.
  // The span's rows of the results are then only scratch memory.
  SampleStream* samples = nullptr;
  int max_samples = 1;  // for a step that goes on, counting those of earlier steps
  int second = 0;       // how many of the last tokens are the second text of a pair
  Output output = kLogits;

  // With this, the model's draft head follows the sequence. If every span samples, it also drafts up to
  // `most_drafts` tokens for this one whenever it has a single token, and the step gives no logits.
  DraftPolicy* policy = nullptr;
  int most_drafts = 0;
  double least_chance = 1;

  // All those of the sequence, in order. The tokens at their positions are ignored.
  std::vector<ImageSpan> images = {};  // NOLINT(*-redundant-member-init): initializers may leave it out
  // Each gets a row for every token: its hidden state after so many layers, and after all of them normed.
  std::vector<std::pair<int, std::span<float>>> taps = {};  // NOLINT(*-redundant-member-init)
};

// For each kind of output: a buffer for the rows of all spans that want it, in their order.
using Results = std::array<float*, kOutputKinds>;

// Not thread-safe: the caller lets one step run at a time.
class Engine {
 public:
  // `gpu` may be null.
  Engine(const Gguf& file, std::unique_ptr<Host> host, std::unique_ptr<Accelerator> gpu,
         const EngineOptions& options);

  const Spec& spec() const { return *spec_; }
  const Placement& placement() const { return placement_; }
  bool has_draft_head() const { return draft_head_.has_value(); }
  // Why the head was left out, if it was.
  const std::string& draft_fault() const { return draft_fault_; }
  Sequence new_sequence(Window window, CacheTypes types, Lora lora) const;
  std::shared_ptr<Adapter> load_adapter(const Gguf& file);

  const Budget& budget() const { return *budget_; }
  // The host's memory includes a device's, if the two share it.
  size_t host_cache_bytes_used() const { return unified_memory() ? budget_->used : budget_->used_on_host; }
  void limit_host_cache(size_t bytes);

  // Reads positions of one page table, each its token_bytes() long, or writes them. Any thread may call this.
  // Writing is only for a sequence that has just been restored, and shares no page.
  void copy_positions(const Sequence& sequence, size_t table, Positions positions, bool to_cache) const;
  // The same for the state of all recurrent layers.
  void copy_state(const Sequence& sequence, std::span<uint8_t> bytes, bool to_cache) const;

  // Appends each span's tokens to its sequence in one forward pass. While every span samples, and none came
  // with a draft or has ended, the step goes on generating until `duration` has passed. If `poll` throws,
  // each sequence holds just the tokens of the passes that were finished. `seen` may be null.
  void step(Results out, std::span<Span> spans, std::chrono::duration<double> duration,
            const std::function<void()>& poll, Observations* seen);
  // Takes the draft head's pages for `count` more tokens. Throws OutOfMemoryError.
  void reserve_head(Sequence& sequence, int count) const;
  // Runs the draft head apart from a step, for a caller that must see the draft tokens first.
  void draft(std::span<DraftRequest> requests, int vocabulary);

 private:
  bool unified_memory() const { return gpu_ && gpu_->shares_host_memory(); }
  void check_own(const Sequence* sequence) const;
  Network network() const { return {*spec_, placement_, *host_, gpu_.get()}; }
  void check(std::span<const int32_t> tokens) const;
  void check(const Span& span) const;
  bool add_drafts(std::span<Span> spans);
  Batch batch_of(Results out, std::span<const Span> spans) const;
  int listed_runs(std::span<const Span> spans) const;
  void run(Results out, std::span<Span> spans, const std::function<void()>& poll, Observations* seen);

  std::unique_ptr<Spec> spec_;
  std::unique_ptr<Host> host_;
  std::unique_ptr<Accelerator> gpu_;  // null unless a block runs there
  Placement placement_;
  std::shared_ptr<Budget> budget_ = std::make_shared<Budget>();
  std::optional<PageShape> typical_page_;  // unless the budget is fixed
  size_t most_pages_ = 0;                  // that the device's memory allows
  std::optional<DraftHead> draft_head_;
  std::string draft_fault_;
  DraftCosts draft_costs_;
  Buffer logits_, states_;  // of a pass with the draft head
  Memory packed_;
  std::vector<std::shared_ptr<const File>> mapped_;
};

}  // namespace llamacore
