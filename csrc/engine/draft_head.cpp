#include "engine/draft_head.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "kv/draft_cache.h"

namespace llamacore {
namespace {

// While a head drafts nothing, it catches up with so many tokens at once, and reads its weights only once.
constexpr size_t kMostWaiting = 32;

std::vector<Stack> all_stacks(const Block& block) {
  std::vector<Stack> stacks = block.matrices();
  if (const Experts* experts = block.routed_experts())
    std::ranges::move(experts->stacks(), std::back_inserter(stacks));
  return stacks;
}

// The index of the largest logit, and its lead over the next.
std::pair<int32_t, float> best_of(std::span<const float> logits) {
  int32_t best = 0;
  float first = -INFINITY, second = -INFINITY;
  for (int32_t i = 0; i < std::ssize(logits); ++i) {
    if (logits[i] <= second) continue;
    second = std::min(first, logits[i]);
    if (logits[i] > first) first = logits[i], best = i;
  }
  return {best, first - second};
}

// A block that uses the model's matrices or cache runs where those are. The others go with the model's head,
// if the GPU can take all of them.
class HeadPlacer {
 public:
  HeadPlacer(DraftSpec& spec, const Network& model) : spec_(spec), model_(model) {
    for (const Matrix& matrix : spec.matrices) own_.insert(&matrix);
  }

  Placement place(CacheTypes types, const std::function<void(size_t)>& progress) {
    choose(model_.placement.obstacles.back());
    if (const std::optional<Obstacle> obstacle = load(types, progress)) {
      choose(obstacle);
      if (const std::optional<Obstacle> still = load(types, progress))
        fail<DeviceError>("the draft head cannot run on the GPU: ", still->reason);
    }
    out_.host_matrices = release_unneeded(spec_, own_stacks(false), own_stacks(true));
    return std::move(out_);
  }

 private:
  void choose(const std::optional<Obstacle>& usual) {
    const auto& theirs = model_.placement.obstacles;
    out_.obstacles.assign(spec_.blocks.size(), usual);
    for (const auto& block : spec_.blocks) {
      const auto borrowed = [&](const Stack& stack) { return !own_.contains(stack[0]); };
      if (std::ranges::any_of(block->matrices(), borrowed))
        out_.obstacles[block->index] = block->index == 0 ? theirs.front() : theirs.back();
      if (spec_.reads_model_cache && block->kv_cache() != nullptr)
        out_.obstacles[block->index] = theirs[block->kv_cache()->owner];
    }
  }

  std::vector<Stack> own_stacks(bool on_gpu) const {
    std::vector<Stack> stacks;
    for (const auto& block : spec_.blocks) {
      if (out_.on_gpu(block->index) == on_gpu)
        std::ranges::move(all_stacks(*block), std::back_inserter(stacks));
    }
    std::erase_if(stacks, [&](const Stack& stack) { return !own_.contains(stack[0]); });
    return stacks;
  }

  // Loads the blocks that are chosen for the GPU, or says why it cannot.
  std::optional<Obstacle> load(CacheTypes types, const std::function<void(size_t)>& progress) const {
    if (!out_.uses_gpu()) return {};
    Accelerator& gpu = *model_.gpu;
    for (const auto& block : spec_.blocks) {
      if (!out_.on_gpu(block->index)) continue;
      if (auto obstacle = block->obstacle(gpu, types)) return obstacle;
      if (block->routed_experts() == nullptr) continue;
      if (auto obstacle = gpu.obstacle(*block->routed_experts())) return obstacle;
    }
    const std::vector<Stack> stacks = own_stacks(true);
    size_t bytes = 0;
    for (const Stack& stack : stacks) {
      if (auto obstacle = gpu.obstacle(stack)) return obstacle;
      bytes += gpu.bytes_for(stack);
    }
    // What is left on the device is the model's room for its KV cache, of which a head may take little.
    if (bytes > gpu.free_bytes() / 4) return Obstacle{Obstacle::kNoMemory, "no room on the device"};
    try {
      gpu.load(stacks);
    } catch (const OutOfMemoryError& error) {
      return Obstacle{Obstacle::kNoMemory, error.what()};
    }
    for (const Stack& stack : stacks) progress(stack.size() * stack[0]->bytes());
    return {};
  }

  DraftSpec& spec_;
  const Network& model_;
  std::set<const Matrix*> own_;
  Placement out_;
};

}  // namespace

DraftHead::DraftHead(std::unique_ptr<DraftSpec> spec, const Network& model, CacheTypes types,
                     std::shared_ptr<Budget> budget, const std::function<void(size_t)>& progress)
    : spec_(std::move(spec)),
      host_(model.host),
      gpu_(model.gpu),
      budget_(std::move(budget)),
      placement_(HeadPlacer(*spec_, model).place(types, progress)) {}

DraftCache& DraftHead::cache_of(Sequence& sequence) const {
  if (!sequence.draft_cache) {
    CacheLayout layout =
        spec_->reads_model_cache ? CacheLayout() : network().cache_layout(sequence.layout().types);
    sequence.draft_cache = std::make_shared<DraftCache>(
        Sequence(budget_, std::move(layout), sequence.window()), spec_->output_widths[kHidden]);
  }
  return *sequence.draft_cache;
}

void DraftHead::reserve(Sequence& sequence, int count) const {
  DraftCache& cache = cache_of(sequence);
  if (!spec_->reads_model_cache)
    cache.sequence.reserve(static_cast<int>(cache.waiting_tokens().size()) + count);
}

bool DraftHead::try_reserve(Sequence& sequence, int count) const {
  try {
    reserve(sequence, count);
    return true;
  } catch (const OutOfMemoryError&) {
    return false;
  }
}

void DraftHead::add(Batch& batch, Sequence& sequence, std::span<const int32_t> tokens,
                    std::span<const float> states, int outputs) const {
  batch.earlier_states.insert(batch.earlier_states.end(), states.begin(), states.end());
  spec_->reads_model_cache ? batch.add_query(sequence, tokens.back())
                           : batch.add(sequence.draft_cache->sequence, tokens, outputs);
}

void DraftHead::follow(Sequence& sequence, std::span<const int32_t> tokens, const float* states) {
  DraftCache& cache = cache_of(sequence);
  cache.append(sequence.length() - static_cast<int>(tokens.size()), tokens, states);
  const std::span waiting = cache.waiting_tokens();
  if (!spec_->reads_model_cache) {
    if (waiting.size() < kMostWaiting) return;
    if (try_reserve(sequence, 0)) {
      Batch batch(*spec_, waiting.size());
      add(batch, sequence, waiting,
          cache.waiting_states().first(waiting.size() * spec_->output_widths[kHidden]), 0);
      network().run(batch, [] {}, nullptr);
      cache.sequence.commit(static_cast<int>(waiting.size()));
    }
  }
  cache.clear_waiting();
}

void DraftHead::draft(std::span<DraftRequest> requests, int vocabulary) {
  std::vector<Draft> drafts;
  for (DraftRequest& request : requests) {
    Sequence& sequence = *request.sequence;
    const int length = sequence.length();
    if (spec_->reads_model_cache && sequence.reach(length - 1) != length - 1) continue;  // its window is gone
    if (request.count > 0 && sequence.draft_cache && sequence.draft_cache->end() == length &&
        try_reserve(sequence, request.count))
      drafts.push_back({&request, {}});
  }
  while (!drafts.empty()) {
    draft_next(drafts, vocabulary);
    std::erase_if(drafts, [](const Draft& each) { return each.ended; });
  }
  for (DraftRequest& request : requests) {
    if (request.drafts.empty()) continue;
    // The head will see these positions again, with the model's own states.
    Sequence& own = request.sequence->draft_cache->sequence;
    own.truncate(own.length() - static_cast<int>(request.drafts.size()));
    if (request.policy != nullptr)
      request.drafts.resize(std::min<size_t>(request.drafts.size(), request.policy->verified()));
  }
}

// One pass, which adds a token to each draft.
void DraftHead::draft_next(std::span<Draft> drafts, int vocabulary) {
  const int count = static_cast<int>(drafts.size()), width = spec_->output_widths[kHidden];
  size_t capacity = count;
  for (const Draft& each : drafts) capacity += each.request->sequence->draft_cache->waiting_tokens().size();
  Batch batch(*spec_, capacity);
  for (const auto& [request, state, ended] : drafts) {
    const DraftCache& cache = *request->sequence->draft_cache;
    const bool first = request->drafts.empty();
    std::vector tokens(cache.waiting_tokens().begin(), cache.waiting_tokens().end());
    tokens.push_back(first ? request->token : request->drafts.back());
    add(batch, *request->sequence, tokens, first ? cache.waiting_states() : std::span(state), 1);
  }
  const Rows logits{logits_.get<float>(static_cast<size_t>(count) * vocabulary), count, vocabulary};
  const Rows states{states_.get<float>(static_cast<size_t>(count) * width), count, width};
  batch.results[kLogits] = logits, batch.results[kHidden] = states;
  network().run(batch, [] {}, nullptr);

  for (int row = 0; auto& [request, state, ended] : drafts) {
    DraftCache& cache = *request->sequence->draft_cache;
    if (!spec_->reads_model_cache) cache.sequence.commit(static_cast<int>(cache.waiting_tokens().size()) + 1);
    cache.clear_waiting();
    state.assign(states[row], states[row] + width);
    const std::span own(logits[row++], vocabulary);
    const auto [token, margin] = best_of(own);
    request->drafts.push_back(token);
    if (request->logits != nullptr) request->logits->insert(request->logits->end(), own.begin(), own.end());
    ended = (request->policy != nullptr && !request->policy->offer(token, margin)) ||
            std::ssize(request->drafts) == request->count;
  }
}

}  // namespace llamacore
