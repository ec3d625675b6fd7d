// The variants of the matmul and attention kernels, in order of preference for each batch size.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "gpu/device.h"
#include "gpu/kernels/args.h"
#include "gpu/tiles.h"
#include "kv/page.h"
#include "model/operands.h"

namespace llamacore {

struct MatmulVariant {
  // kWeightedInput is what `norm_input` makes, and the last two are `mma_input`'s.
  enum Reads : uint8_t { kAnyInput, kWeightedInput, kF16Input, kWarpgroupInput };

  std::string name;
  Program program;        // without a format's definitions
  int tokens, side_rows;  // of one group
  Reads reads;
  int span = 1;           // the most blocks of rows that a group can take
  int scratch_bytes = 0;  // of `mma_matvec`, for its input and the sums of its slices

  // The same as `span`, as far as there is the scratch memory. It may be 0.
  int most_blocks(int all_tokens, int cols) const;
};

// Matmuls are bucketed by their number of tokens. These are the upper limits of all buckets but the last.
constexpr std::array kBucketTokens{1, 8, 32, 64};
constexpr size_t kTokenBuckets = kBucketTokens.size() + 1;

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
  // The last two are `mma_decode` and `mma_attend`, which apply the queries' norm too.
  enum Kind : uint8_t { kPortable, kFewOnTensorCores, kManyOnTensorCores };

  std::string name;
  Kind kind = kPortable;
  Program program;
  Program fold;                // for a context that is split among groups
  int queries = MOST_QUERIES;  // of one group
  int segment = 256;           // as in kernels/segments.cl
};

// For a sequence with few new tokens, or with many.
std::vector<AttentionVariant> attention_variants(bool many, const HeadShape& shape, const DeviceInfo& device);

}  // namespace llamacore
