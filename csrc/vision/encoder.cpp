#include "vision/encoder.h"

#include <numeric>

#include "base/error.h"
#include "base/float_mode.h"

namespace llamacore {

// Every weight serves hundreds of patches, so packing them always pays.
VisionEncoder::VisionEncoder(const Gguf& file, std::unique_ptr<Host> host, std::unique_ptr<Accelerator> gpu,
                             const std::function<void(size_t)>& progress)
    : host_(std::move(host)), gpu_(std::move(gpu)) {
  {
    const FloatMode mode;
    spec_ = mmproj::read_encoder(file);
  }
  size_t done = 0;
  const auto advance = [&](size_t bytes) { progress(done += bytes); };
  Offload offload;
  offload.context_size = kPageTokens;      // the layers use the same pages in turn
  if (spec_->layers == 0) gpu_ = nullptr;  // placement goes by layers, and two matmuls are little work
  placement_ = place(*spec_, gpu_.get(), offload, advance);
  if (!placement_.uses_gpu()) gpu_ = nullptr;
  packed_ = host_->pack(placement_.host_matrices, advance);
}

void VisionEncoder::check(const Patches& patches) const {
  const size_t count = patches.count;
  const std::vector<int>& windows = patches.windows;
  const bool tiled =
      std::ranges::all_of(windows, [](int size) { return size > 0; }) &&
      std::reduce(windows.begin(), windows.end(), int64_t{0}) == (spec_->windowed ? patches.count : 0);
  if (count == 0 || count % spec_->merged != 0 || patches.pixels.size() != count * spec_->patch_values ||
      (!patches.positions.empty() && patches.positions.size() != count * spec_->width) ||
      patches.places.size() != 2 * count || !tiled)
    fail<std::invalid_argument>("the patches do not fit the image encoder");
}

void VisionEncoder::encode(float* out, const Patches& patches, const std::function<void()>& poll) {
  check(patches);
  const FloatMode mode;
  const Network network{*spec_, placement_, *host_, gpu_.get()};
  const CacheLayout layout = network.cache_layout(Offload().types);
  const auto budget = std::make_shared<Budget>();
  std::deque<Sequence> sequences;
  const auto sequence_of = [&](int count) -> Sequence& {
    Sequence& sequence = sequences.emplace_back(budget, layout, Window{count, 0});
    sequence.reserve(count);
    return sequence;
  };

  PatchBatch batch(*spec_, patches.count);
  batch.patches = &patches, batch.planes = out;
  const Sequence& whole = sequence_of(patches.count);
  for (int i = 0; i < patches.count; ++i) {
    const auto place = patches.places.subspan(2 * static_cast<size_t>(i));
    batch.slots.push_back(
        {&whole, i, patches.count, batch.add_rope_tables_at(whole, {0, place[0], place[1]}), {}});
    batch.output_rows.push_back(i);
  }
  batch.output_slots = batch.slots;
  for (const int count : patches.windows) {
    const Sequence& window = sequence_of(count);
    for (int i = 0; i < count; ++i)
      batch.window_slots.push_back({&window, i, count, batch.slots[batch.window_slots.size()].rope, {}});
  }
  network.run(batch, poll, nullptr);
}

}  // namespace llamacore
