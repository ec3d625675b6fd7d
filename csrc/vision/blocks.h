// The kinds of block that only image encoders have.
#pragma once

#include "model/blocks/attention.h"
#include "model/blocks/feed_forward.h"
#include "vision/vision_spec.h"

namespace llamacore {

inline const PatchBatch& patch_batch(const Pass& p) { return static_cast<const PatchBatch&>(p.batch); }

// Starts the residual stream as patch_norm(projection(pixel_norm(pixels))) + positions.
struct PatchBlock final : Block {
  Norm pixel_norm, patch_norm;
  Linear projection;

  std::vector<Stack> matrices() const override { return list({projection.weight}); }

  void forward(Pass& p) const override {
    const Patches& patches = *patch_batch(p).patches;
    const Rows pixels = p.rows(Scratch::kF, projection.weight->cols);
    p.op->upload(pixels, patches.pixels.data());
    p.norm(pixels, pixel_norm);
    p.x = p.rows(Scratch::kX, projection.rows());
    p.linear({{p.x, projection}}, pixels);
    p.norm(p.x, patch_norm);
    if (patches.positions.empty()) return;
    const Rows positions = p.rows(Scratch::kY, p.x.width);
    p.op->upload(positions, patches.positions.data());
    p.add_to_stream(positions);
  }
};

// Attention within each window of the image. It cannot be the last attention block, after which the pass
// goes back to the batch's own slots.
struct WindowAttentionBlock final : AttentionBlock {
  void forward(Pass& p) const override {
    p.slots = patch_batch(p).window_slots;
    AttentionBlock::forward(p);
    p.slots = p.batch.slots;
  }
};

// The ranges that Gemma 4's small encoders hold a matmul's input and output to.
struct Clamps {
  std::array<float, 2> in, out;

  // These run only on the host, since the back ends' own clamp is symmetric.
  static Obstacle obstacle() { return {Obstacle::kNotAsked, "its matmuls are clamped"}; }

  Rows linear(Pass& p, Scratch scratch, const Linear& matrix, Rows from) const {
    const Rows held = p.rows(Scratch::kZ, from.width), to = p.rows(scratch, matrix.rows());
    hold(held, from, in);
    p.linear({{to, matrix}}, held);
    hold(to, to, out);
    return to;
  }

 private:
  static void hold(Rows to, Rows from, std::array<float, 2> range) {
    std::transform(from.data, from.data + from.size(), to.data,
                   [range](float x) { return std::min(std::max(x, range[0]), range[1]); });
  }
};

struct ClampedAttentionBlock final : AttentionBlock {
  std::array<Clamps, 4> clamps{};  // of the queries, keys, values and output

  std::optional<Obstacle> obstacle(Accelerator& /*gpu*/, CacheTypes /*types*/) const override {
    return Clamps::obstacle();
  }
  void forward(Pass& p) const override {
    using enum Scratch;
    const Rows h = p.normed_input(), out = p.rows(kA, wo.weight->cols);
    const Rows q = clamps[0].linear(p, kQ, wq, h), k = clamps[1].linear(p, kK, wk, h),
               v = clamps[2].linear(p, kV, wv, h);
    p.norm(v, v_norm);
    p.op->store(attention, p.slots, k, v);
    p.op->attend(out, attention, p.slots, q);
    p.add_to_stream(clamps[3].linear(p, kY, wo, out));
  }
};

struct ClampedFeedForwardBlock final : Block {
  FeedForward ffn;
  Activation activation{};
  std::array<Clamps, 3> clamps{};  // of the gate, up and down

  std::vector<Stack> matrices() const override {
    return list({ffn.gate.weight, ffn.up.weight, ffn.down.weight});
  }
  std::optional<Obstacle> obstacle(Accelerator& /*gpu*/, CacheTypes /*types*/) const override {
    return Clamps::obstacle();
  }
  void forward(Pass& p) const override {
    using enum Scratch;
    const Rows h = p.normed_input();
    const Rows gate = clamps[0].linear(p, kGate, ffn.gate, h), up = clamps[1].linear(p, kUp, ffn.up, h);
    p.op->modulate(up, activation, gate);
    p.add_to_stream(clamps[2].linear(p, kY, ffn.down, up));
  }
};

// Joins each run of patches into a row, and gives one plane of the result:
// last(gelu(first(mixer(joined_norm(row))))), of which only `last` must be there. The stream stays as it is.
struct ProjectorBlock final : Block {
  enum Join : uint8_t { kPatchByPatch, kChannelByChannel, kSum };

  int plane = 0, merged = 1;
  Join join = kPatchByPatch;
  std::vector<float> factors, offsets;  // of each channel of a sum
  Norm joined_norm;
  Linear mixer, first, last;

  std::vector<Stack> matrices() const override { return list({mixer.weight, first.weight, last.weight}); }

  void forward(Pass& p) const override {
    using enum Scratch;
    const Rows h = p.normed_input();
    Rows row = join == kPatchByPatch ? h.reshaped(merged * h.width) : joined_on_host(p, h);
    const auto through = [&](Scratch scratch, const Linear& linear, Input in) {
      row = p.op->rows(scratch, row.count, linear.rows());
      p.op->linear({{row, linear}}, in);
    };
    if (joined_norm) {
      const Rows normed = p.op->rows(kA, row.count, row.width);
      p.op->norm(normed, joined_norm, row);
      row = normed;
    }
    if (mixer) through(kGate, mixer, row);
    if (first) {
      through(kUp, first, row);
      p.op->apply(row, {Activation::kExactGelu, 0});
    }
    through(kResults, last, row);
    p.op->download(patch_batch(p).planes + plane * row.size(), row);
  }

 private:
  // This happens once for an image, so it needs no kernel.
  Rows joined_on_host(Pass& p, Rows h) const {
    const Rows in = p.host.rows(Scratch::kZ, h.count, h.width);
    const Rows out = p.host.rows(Scratch::kF, h.count / merged, join == kSum ? h.width : merged * h.width);
    p.op->download(in.data, h);
    for (int row = 0; row < out.count; ++row) {
      if (join == kSum) std::ranges::copy(offsets, out[row]);
      for (int patch = 0; patch < merged; ++patch) {
        const float* from = in[row * merged + patch];
        for (int i = 0; i < in.width; ++i)
          join == kSum ? out[row][i] += factors[i] * from[i] : out[row][i * merged + patch] = from[i];
      }
    }
    const Rows joined = p.op->rows(Scratch::kF, out.count, out.width);
    if (!p.op->on_host()) p.op->upload(joined, out.data);
    return joined;
  }
};

}  // namespace llamacore
