#include "engine/network.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "model/pass.h"

namespace llamacore {
namespace {

// Work that is left in a device's queue holds on to the model's memory. Nobody wants its results.
void drain(Ops& device) {
  try {
    device.wait();
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the first exception is the cause
  }
}

}  // namespace

CacheLayout Network::cache_layout(CacheTypes types) const {
  CacheLayout layout{types, std::vector<size_t>(spec.blocks.size()), {}, {}, {}, spec.sliding_window};
  std::array<std::vector<size_t>, 2> pools;
  std::vector<size_t> states;
  for (const auto& block : spec.blocks) {
    size_t& place = layout.offsets[block->index];
    const bool on_gpu = placement.on_gpu(block->index);
    if (block->recurrent()) {
      place = on_gpu ? states.size() : layout.state.host_bytes;
      (on_gpu ? layout.state.device_bytes : layout.state.host_bytes) += block->state_bytes();
      if (on_gpu) states.push_back(block->state_bytes());
    }
    if (!block->owns_kv_cache()) continue;
    PageShape& pages = block->slides() ? layout.sliding_pages : layout.pages;
    std::vector<size_t>& pool = pools[block->slides() ? 1 : 0];
    // An encoder never comes back to a layer, so its layers take the same place in turn.
    place = !spec.causal ? 0 : on_gpu ? pool.size() : pages.host_bytes;
    const size_t bytes = layer_page_bytes(*block->kv_cache(), types);
    if (!on_gpu) {
      pages.host_bytes = std::max(pages.host_bytes, place + bytes);
      continue;
    }
    if (const std::optional<Obstacle> obstacle = block->obstacle(*gpu, types))
      fail<DeviceError>(obstacle->reason,
                        ". Give Model this cache_type, so that it can place its layers for it");
    pool.resize(place + 1);
    pool[place] = std::max(pool[place], bytes);
    pages.device_bytes = std::reduce(pool.begin(), pool.end());
  }
  if (!pools[0].empty()) layout.pages.pool = gpu->page_pool(pools[0]);
  if (!pools[1].empty()) layout.sliding_pages.pool = gpu->page_pool(pools[1]);
  if (!states.empty()) layout.state.pool = gpu->page_pool(states);
  return layout;
}

void Network::run(const Batch& batch, const std::function<void()>& poll, Observations* seen) const {
  std::array<Ops*, 2> ops{&host, gpu};
  std::vector<std::unique_ptr<Ops>> observers;
  for (Ops*& each : ops) {
    if (seen != nullptr && each != nullptr) each = observers.emplace_back(observe(*each, *seen)).get();
  }
  std::vector<Ops*> backends;
  backends.reserve(spec.blocks.size());
  for (const auto& block : spec.blocks) backends.push_back(ops[placement.on_gpu(block->index) ? 1 : 0]);
  try {
    Pass(spec, batch, backends, *ops[0]).run(poll);
  } catch (...) {
    if (gpu != nullptr) drain(*gpu);
    throw;
  }
}

}  // namespace llamacore
