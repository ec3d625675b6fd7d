// Runs a model's draft head. docs/speculation.md describes the method.
#pragma once

#include "engine/draft_policy.h"
#include "engine/network.h"
#include "model/draft_spec.h"

namespace llamacore {

// Asks for `count` tokens that may follow `token`, which follows the sequence's own.
struct DraftRequest {
  Sequence* sequence = nullptr;
  int32_t token = 0;
  int count = 0;
  std::vector<int32_t> drafts;
  std::vector<float>* logits = nullptr;  // if wanted: gains those behind each draft token
  DraftPolicy* policy = nullptr;         // may end the draft early, in a round that it has begun
};

class DraftHead {
 public:
  // Places the head beside the model, and loads its share of the GPU. Throws DeviceError if it cannot run.
  DraftHead(std::unique_ptr<DraftSpec> spec, const Network& model, CacheTypes types,
            std::shared_ptr<Budget> budget, const std::function<void(size_t)>& progress);

  const Spec& spec() const { return *spec_; }
  const Placement& placement() const { return placement_; }

  // Takes the head's pages for so many more tokens of the sequence. Throws OutOfMemoryError.
  void reserve(Sequence& sequence, int count) const;
  // The model has just committed these tokens, and `states` has its final hidden state after each.
  void follow(Sequence& sequence, std::span<const int32_t> tokens, const float* states);
  // Drafts the most likely tokens among the first `vocabulary` ids. A request gets none if the head has not
  // followed its sequence to the end, or memory is short.
  void draft(std::span<DraftRequest> requests, int vocabulary);

 private:
  Network network() const { return {*spec_, placement_, host_, gpu_}; }
  DraftCache& cache_of(Sequence& sequence) const;
  bool try_reserve(Sequence& sequence, int count) const;
  void add(Batch& batch, Sequence& sequence, std::span<const int32_t> tokens, std::span<const float> states,
           int outputs) const;
  struct Draft {
    DraftRequest* request;
    std::vector<float> state;  // the head's own, from the pass before
    bool ended = false;
  };
  void draft_next(std::span<Draft> drafts, int vocabulary);

  std::unique_ptr<DraftSpec> spec_;
  Host& host_;
  Accelerator* gpu_;
  std::shared_ptr<Budget> budget_;
  Placement placement_;
  Buffer logits_, states_;
};

}  // namespace llamacore
