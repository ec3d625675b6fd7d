// The forward pass can change back ends between any two blocks. Each change costs a transfer, so blocks are
// placed in groups: a layer, together with all layers that share its KV cache.
#include "engine/placement.h"

#include <map>
#include <set>

#include "base/bits.h"
#include "base/error.h"

namespace llamacore {
namespace {

// A block fits if its cache does too, for a text of this length. Longer ones get what is left.
constexpr int kFittedTokens = 4096;
// When a driver refuses memory that it seemed to have, this much is given back for the cache and the work.
constexpr size_t kHeadroom = size_t{768} << 20;

class Placer {
 public:
  Placer(Spec& spec, const Offload& offload) : spec_(spec), offload_(offload) {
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
    const std::vector<std::string> faults = gpu.faults();
    out_.faults.insert(out_.faults.end(), faults.begin(), faults.end());
  }

  void load(Accelerator& gpu, const std::function<void(size_t)>& progress) {
    int layer = spec_.layers;
    try {
      for (; layer >= -1; --layer) {
        std::vector<Stack> stacks = gpu_stacks(layer);
        std::erase_if(stacks, [](const Stack& stack) { return stack[0]->resident != nullptr; });
        gpu.load(stacks);
        for (const Stack& stack : stacks) progress(stack.size() * stack[0]->bytes());
      }
    } catch (const OutOfMemoryError& error) {
      out_.faults.emplace_back(error.what());
      for (size_t freed = 0; layer < spec_.layers && freed < kHeadroom;) {
        for (const Stack& stack : gpu_stacks(++layer)) freed += gpu.bytes_for(stack);
      }
      for (; layer >= -1; --layer)
        keep_on_host(group_of(layer), Obstacle{Obstacle::kNoMemory, "the device refused memory"});
      follow_neighbours();
    }
  }

  void keep_all_on_host() { std::ranges::fill(out_.obstacles, Obstacle{Obstacle::kNotAsked, "no GPU"}); }

  Placement finish() {
    std::set<const Matrix*> host, gpu;
    for (const auto& block : spec_.blocks) {
      for (const Stack& stack : block->matrices())
        (on_gpu(block.get()) ? gpu : host).insert(stack.begin(), stack.end());
    }
    for (Matrix& matrix : spec_.matrices) {
      if (!gpu.contains(&matrix)) matrix.resident = nullptr;
      if (host.contains(&matrix)) {
        out_.host_matrices.push_back(&matrix);
      } else {
        if (!matrix.resident) fail<std::logic_error>("no block lists the matrix ", matrix.name);
        matrix.source = nullptr, matrix.file = nullptr;
      }
    }
    return std::move(out_);
  }

 private:
  using Group = std::vector<const Block*>;

  bool on_gpu(const Block* block) const { return out_.on_gpu(block->index); }

  Group group_of(int layer) const {
    Group group;
    for (const auto& block : spec_.blocks) {
      if (leaders_.at(block->layer) == leaders_.at(layer)) group.push_back(block.get());
    }
    return group;
  }

  std::vector<Stack> gpu_stacks(int layer) const {
    std::vector<Stack> stacks;
    for (const auto& block : spec_.blocks) {
      if (block->layer == layer && on_gpu(block.get()))
        std::ranges::move(block->matrices(), std::back_inserter(stacks));
    }
    return stacks;
  }

  size_t cache_bytes(const Block& block) const {
    if (!block.owns_kv_cache()) return Snapshots::kMost * block.state_bytes();
    const int window = block.slides() ? spec_.sliding_window : INT_MAX;
    const int tokens = std::min({offload_.context_size, spec_.context_length, kFittedTokens, window});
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
        if (!on_gpu(block)) return true;
        if (!counted_.contains(stack[0])) bytes += gpu.bytes_for(stack);
        added.insert(stack[0]);
      }
    }
    if (bytes > free_bytes_) {
      keep_on_host(group, Obstacle{Obstacle::kNoMemory, "no room on the device"});
      return false;
    }
    free_bytes_ -= bytes;
    counted_.merge(added);
    return true;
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
  std::map<int, int> leaders_;  // of each layer: the first of its group
  size_t free_bytes_ = 0;
  std::set<const Matrix*> counted_;  // so that a tied embedding counts once
  Placement out_;
};

}  // namespace

Placement place(Spec& spec, Accelerator* gpu, const Offload& offload,
                const std::function<void(size_t)>& progress) {
  Placer placer(spec, offload);
  if (gpu == nullptr) {
    placer.keep_all_on_host();
  } else {
    placer.choose(*gpu);
    placer.load(*gpu, progress);
  }
  return placer.finish();
}

}  // namespace llamacore
