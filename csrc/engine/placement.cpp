// The forward pass can change back ends between any two blocks. Each change costs a transfer, so blocks are
// placed in groups: a layer, together with all layers that share its KV cache. Routed experts come last, and
// take the room that is left: a token reads few of them, so they cost the host least for their size.
#include "engine/placement.h"

#include <set>

#include "base/bits.h"
#include "base/error.h"

namespace llamacore {
namespace {

// A block fits if its cache does too, for a text of this length. Longer ones get what is left.
constexpr int kFittedTokens = 4096;
// Experts that do not all fit would leave nothing, so they make room for this many, or for what was asked
// for.
constexpr int kTokensBesideExperts = 8192;
// When a driver refuses memory that it seemed to have, this much is given back for the cache and the work.
constexpr size_t kHeadroom = size_t{768} << 20;
constexpr int kLeastListed = 8192;  // fewer logits than this are as quickly sent whole
constexpr const char* kNoRoom = "no room on the device";

class Placer {
 public:
  Placer(Spec& spec, const Offload& offload, const std::function<void(size_t)>& progress)
      : spec_(spec), offload_(offload), progress_(progress) {
    out_.obstacles.resize(spec.blocks.size());
    for (const auto& block : spec.blocks) leaders_.try_emplace(block->layer, block->layer);
    for (const auto& block : spec.blocks) {
      if (const Attention* a = block->kv_cache()) leaders_[block->layer] = spec.blocks[a->owner]->layer;
    }
  }

  void choose(Accelerator& gpu) {
    free_bytes_ = gpu.free_bytes();
    // The head goes first: it is the largest matmul of a step, and has no cache.
    admit(gpu, group_of(spec_.layers));
    bool all_fit = true;
    int wanted = offload_.layers.value_or(INT_MAX);
    for (int layer = spec_.layers - 1; layer >= 0; --layer) {
      const Group group = group_of(layer);
      if (layer != group.back()->layer) continue;
      const auto layers = std::ranges::count(leaders_, leaders_[layer], &std::pair<const int, int>::second);
      if (layers > wanted)
        keep_on_host(group, Obstacle{Obstacle::kNotAsked, text("gpu_layers=", offload_.layers.value_or(0))});
      all_fit &= admit(gpu, group);
      if (on_gpu(group[0])) wanted -= static_cast<int>(layers);
    }
    if (!all_fit && offload_.layers) {
      out_.faults.push_back(text("gpu_layers=", *offload_.layers, " needs more than the device's ",
                                 gpu.free_bytes(), " free bytes"));
    }
    follow_neighbours();
    admit(gpu, group_of(-1));
    admit_experts(gpu);
    out_.shortlists = on_gpu(spec_.blocks.back().get()) && spec_.output_widths[kLogits] >= kLeastListed &&
                      gpu.makes_shortlists();
    const std::vector<std::string> faults = gpu.faults();
    out_.faults.insert(out_.faults.end(), faults.begin(), faults.end());
  }

  void load(Accelerator& gpu) {
    std::vector<Part> parts;
    for (int layer = spec_.layers; layer >= -1; --layer) parts.push_back({layer, nullptr});
    for (const Block* block : expert_blocks()) {
      if (!out_.host_experts.contains(block->layer)) parts.push_back({block->layer, block->routed_experts()});
    }
    size_t done = 0;
    try {
      for (; done < parts.size(); ++done) {
        std::vector<Stack> stacks = stacks_of(parts[done]);
        std::erase_if(stacks, [](const Stack& stack) { return stack[0]->resident != nullptr; });
        gpu.load(stacks);
        for (const Stack& stack : stacks) progress_(stack.size() * stack[0]->bytes());
      }
      if (!streamed_.empty()) gpu.stream(streamed_, [&] { progress_(0); });
    } catch (const OutOfMemoryError& error) {
      out_.faults.emplace_back(error.what());
      streamed_.clear();
      for (size_t freed = 0; done > 0 && freed < kHeadroom;)
        freed += bytes_for(gpu, stacks_of(parts[--done]));
      const Obstacle refused{Obstacle::kNoMemory, "the device refused memory"};
      for (const Part& part : std::span(parts).subspan(done)) {
        if (part.experts == nullptr) keep_on_host(group_of(part.layer), refused);
        if (part.experts != nullptr) out_.host_experts.emplace(part.layer, refused);
      }
      follow_neighbours();
    }
  }

  void keep_all_on_host() { std::ranges::fill(out_.obstacles, Obstacle{Obstacle::kNotAsked, "no GPU"}); }

  Placement finish() {
    std::vector<Stack> resident = stacks_on(true);
    for (const Experts* experts : streamed_)
      std::ranges::move(experts->stacks(), std::back_inserter(resident));
    out_.host_matrices = release_unneeded(spec_, stacks_on(false), resident);
    for (const Matrix& matrix : spec_.matrices) {
      if (matrix.source == nullptr && !matrix.resident)
        fail<std::logic_error>("no block lists the matrix ", matrix.name);
    }
    std::erase_if(out_.host_experts, [&](const auto& each) { return !on_gpu(group_of(each.first)[0]); });
    out_.shortlists = out_.shortlists && on_gpu(spec_.blocks.back().get());
    out_.streamed_from = streamed_.empty() ? 0 : streamed_[0]->streamed_from();
    return std::move(out_);
  }

 private:
  using Group = std::vector<const Block*>;
  // What is loaded at once: a layer's routed experts, or the rest of it.
  struct Part {
    int layer;
    const Experts* experts;
  };

  bool on_gpu(const Block* block) const { return out_.on_gpu(block->index); }

  Group group_of(int layer) const {
    Group group;
    for (const auto& block : spec_.blocks) {
      if (leaders_.at(block->layer) == leaders_.at(layer)) group.push_back(block.get());
    }
    return group;
  }

  // Those on the GPU, from the last on.
  Group expert_blocks() const {
    Group group;
    for (const auto& block : spec_.blocks) {
      if (block->routed_experts() != nullptr && on_gpu(block.get())) group.insert(group.begin(), block.get());
    }
    return group;
  }

  static size_t bytes_for(const Accelerator& gpu, const std::vector<Stack>& stacks) {
    size_t bytes = 0;
    for (const Stack& stack : stacks) bytes += gpu.bytes_for(stack);
    return bytes;
  }

  std::vector<Stack> stacks_of(Part part) const {
    if (part.experts != nullptr) return part.experts->stacks();
    std::vector<Stack> stacks;
    for (const auto& block : spec_.blocks) {
      if (block->layer == part.layer && on_gpu(block.get()))
        std::ranges::move(block->matrices(), std::back_inserter(stacks));
    }
    return stacks;
  }

  // A sliding window's pages also hold the batch at hand.
  size_t cache_bytes(const Block& block, int length = kFittedTokens, int batch = 0) const {
    if (!block.owns_kv_cache()) return Snapshots::kMost * block.state_bytes();
    const int window = block.slides() ? std::min(spec_.sliding_window, INT_MAX - batch) + batch : INT_MAX;
    const int tokens =
        std::min({offload_.context_size.value_or(INT_MAX), spec_.context_length, length, window});
    return ceil_div(tokens, kPageTokens) * layer_page_bytes(*block.kv_cache(), offload_.types);
  }

  // A block keeps the first obstacle that it met.
  void keep_on_host(const Group& group, const std::optional<Obstacle>& obstacle) {
    for (const Block* block : group) {
      if (on_gpu(block)) out_.obstacles[block->index] = obstacle;
    }
  }

  // Leaves the group on the GPU if that can run all of it. Returns false if it does not fit.
  bool admit(Accelerator& gpu, const Group& group) {
    size_t bytes = 0;
    std::set<const Matrix*> added;
    for (const Block* block : group) {
      if (on_gpu(block)) keep_on_host(group, block->obstacle(gpu, offload_.types));
      bytes += cache_bytes(*block);
      for (const Stack& stack : block->matrices()) {
        if (on_gpu(block)) keep_on_host(group, gpu.obstacle(stack));
        progress_(0);
        if (!on_gpu(block)) return true;
        if (!counted_.contains(stack[0])) bytes += gpu.bytes_for(stack);
        added.insert(stack[0]);
      }
    }
    if (bytes > free_bytes_) {
      keep_on_host(group, Obstacle{Obstacle::kNoMemory, kNoRoom});
      return false;
    }
    free_bytes_ -= bytes;
    counted_.merge(added);
    return true;
  }

  // What the GPU's KV cache takes beyond the share that `admit` gave it.
  size_t more_cache_bytes(int length, int batch) const {
    size_t fitted = 0, wanted = 0;
    for (const auto& block : spec_.blocks) {
      if (on_gpu(block.get())) fitted += cache_bytes(*block), wanted += cache_bytes(*block, length, batch);
    }
    return std::max(fitted, offload_.cache_bytes != 0 ? offload_.cache_bytes : wanted) - fitted;
  }

  // A block whose experts the GPU has kernels for.
  struct Candidate {
    const Block* block;
    size_t bytes;
  };

  void admit_experts(Accelerator& gpu) {
    std::vector<Candidate> candidates;
    std::array<size_t, 3> staging{};
    size_t wanted = 0;
    for (const Block* block : expert_blocks()) {
      const std::vector<Stack> stacks = block->routed_experts()->stacks();
      std::optional<Obstacle> obstacle = gpu.obstacle(*block->routed_experts());
      for (const Stack& stack : stacks) obstacle = obstacle ? obstacle : gpu.obstacle(stack);
      progress_(0);
      const bool asked = block->layer >= offload_.cpu_moe;
      if (!asked) out_.host_experts.emplace(block->layer, Obstacle{Obstacle::kNotAsked, "cpu_moe"});
      if (obstacle) {
        out_.host_experts.emplace(block->layer, *obstacle);
        continue;
      }
      candidates.push_back({block, bytes_for(gpu, stacks)});
      wanted += asked ? candidates.back().bytes : 0;
      for (size_t i = 0; i < stacks.size(); ++i) staging[i] = std::max(staging[i], gpu.bytes_for(stacks[i]));
    }

    // Experts that all fit make way for nothing.
    const bool all_fit = wanted <= free_bytes_;
    const int length = all_fit ? kFittedTokens : offload_.context_size.value_or(kTokensBesideExperts);
    const size_t streaming = staging[0] + staging[1] + staging[2] + more_cache_bytes(length, kStreamedBatch);
    const auto without_streaming = out_.host_experts;
    if (streaming + (all_fit ? wanted : 0) <= free_bytes_) {
      streamed_ = fit_experts(candidates, free_bytes_ - streaming);
      if (host_bytes(gpu) <= offload_.host_bytes) return;
      streamed_.clear();
      out_.host_experts = without_streaming;
    }
    fit_experts(candidates, free_bytes_ - (all_fit ? 0 : std::min(free_bytes_, more_cache_bytes(length, 0))));
  }

  // Returns those that stay on the host.
  std::vector<const Experts*> fit_experts(const std::vector<Candidate>& candidates, size_t room) {
    std::vector<const Experts*> left;
    for (const auto& [block, bytes] : candidates) {
      if (bytes > room) out_.host_experts.emplace(block->layer, Obstacle{Obstacle::kNoMemory, kNoRoom});
      if (out_.host_experts.contains(block->layer)) {
        left.push_back(block->routed_experts());
      } else {
        room -= bytes;
      }
    }
    return left;
  }

  std::vector<Stack> stacks_on(bool gpu) const {
    std::vector<Stack> all;
    const auto add = [&](std::vector<Stack> stacks) { std::ranges::move(stacks, std::back_inserter(all)); };
    for (const auto& block : spec_.blocks) {
      const bool resident = on_gpu(block.get()) && !out_.host_experts.contains(block->layer);
      if (on_gpu(block.get()) == gpu) add(block->matrices());
      if (block->routed_experts() != nullptr && resident == gpu) add(block->routed_experts()->stacks());
    }
    return all;
  }

  // Of the weights in the host's memory, where streamed experts lie twice.
  size_t host_bytes(const Accelerator& gpu) const {
    size_t bytes = 0;
    const auto count = [&](const std::vector<Stack>& stacks) {
      for (const Stack& stack : stacks) bytes += stack.size() * stack[0]->bytes();
    };
    count(stacks_on(false));
    if (gpu.shares_host_memory()) count(stacks_on(true));
    for (const Experts* experts : streamed_) count(experts->stacks());
    return bytes;
  }

  // The embedding goes with the first layer, which saves a transfer, and the head does not go alone.
  void follow_neighbours() {
    const Group embedding = group_of(-1), head = group_of(spec_.layers);
    const auto layers = std::span(out_.obstacles).first(head[0]->index).subspan(embedding.size());
    keep_on_host(embedding, layers.front());
    if (std::ranges::none_of(layers, std::logical_not())) keep_on_host(head, layers.back());
  }

  Spec& spec_;
  const Offload& offload_;
  const std::function<void(size_t)>& progress_;
  std::map<int, int> leaders_;  // of each layer: the first of its group
  size_t free_bytes_ = 0;
  std::set<const Matrix*> counted_;  // so that a tied embedding counts once
  std::vector<const Experts*> streamed_;
  Placement out_;
};

}  // namespace

std::vector<Matrix*> release_unneeded(Spec& spec, const std::vector<Stack>& on_host,
                                      const std::vector<Stack>& on_gpu) {
  std::set<const Matrix*> host, gpu;
  for (const Stack& stack : on_host) host.insert(stack.begin(), stack.end());
  for (const Stack& stack : on_gpu) gpu.insert(stack.begin(), stack.end());
  std::vector<Matrix*> host_matrices;
  for (Matrix& matrix : spec.matrices) {
    if (!gpu.contains(&matrix)) matrix.resident = nullptr;
    if (host.contains(&matrix)) {
      host_matrices.push_back(&matrix);
    } else {
      matrix.source = nullptr, matrix.file = nullptr, matrix.storage = nullptr;
    }
  }
  return host_matrices;
}

Placement place(Spec& spec, Accelerator* gpu, const Offload& offload,
                const std::function<void(size_t)>& progress) {
  Placer placer(spec, offload, progress);
  if (gpu == nullptr) {
    placer.keep_all_on_host();
  } else {
    placer.choose(*gpu);
    placer.load(*gpu);
  }
  Placement out = placer.finish();
  if (gpu != nullptr && out.uses_gpu()) out.batch_dependence = gpu->batch_dependence();
  if (out.batch_dependence.empty() && out.streamed_from != 0)
    out.batch_dependence = "the CPU and the GPU round those experts differently";
  return out;
}

}  // namespace llamacore
