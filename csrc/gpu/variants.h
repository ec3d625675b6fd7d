// The variants of the matmul and attention kernels, in order of preference for each batch size.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "gpu/device.h"
#include "gpu/tiles.h"
#include "kv/page.h"
#include "model/operands.h"

namespace llamacore {

// The kernel option under which a token's bits do not depend on its batch.
constexpr const char* kInvariant = "#define INVARIANT 1\n";

struct MatmulVariant {
  // kWeightedInput is what `norm_input` makes, and the last two are `mma_input`'s.
  enum Reads : uint8_t { kAnyInput, kRoundedInput, kNormedInput, kWeightedInput, kF16Input, kWarpgroupInput };

  std::string name;
  Program program;        // without a format's definitions
  int tokens, side_rows;  // of one group
  Reads reads;
};

// Matmuls are bucketed by their number of tokens. These are the upper limits of all buckets but the last.
constexpr std::array kBucketTokens{1, 8, 32, 64};
constexpr size_t kTokenBuckets = kBucketTokens.size() + 1;

// The most pairs of panels that a group of `dot_matvec` has the shared memory for. It may be 0.
int most_matvec_pairs(const TileFormat& format, int cols);

// Best first. The later ones are fallbacks.
std::vector<MatmulVariant> matmul_variants(size_t bucket, const TileFormat& format, const DeviceInfo& device);

// What `route` is compiled for.
std::string router_options(const Router& router);

// What the delta net's kernels are compiled for.
std::string delta_options(const DeltaRule& net);

// What the attention kernels are compiled for.
struct HeadShape {
  HeadShape(const Attention& attention, CacheTypes types);

  auto operator<=>(const HeadShape&) const = default;
  // As macros. Nothing for a CPU device such as PoCL, which compiles slowly and gains little.
  std::string defines(const DeviceInfo& device) const;

  int key_size, value_size;  // padded
  int key_bits, value_bits;
  int group;
  bool latent, sparse;
};

struct AttentionVariant {
  std::string name;
  Program program;
  int queries;  // of one group
  bool reads_f16;
  bool fuses_norm = false;
  int groups_per_unit = 8;  // that keep a device's memory busy
  bool segmented = false;   // it splits a context as segments.cl says, and not evenly
};

// For a sequence with few new tokens, or with many.
std::vector<AttentionVariant> attention_variants(bool many, const HeadShape& shape, const DeviceInfo& device);

}  // namespace llamacore
