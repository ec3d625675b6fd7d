#include "gpu/variants.h"

#include <algorithm>

#include "base/bits.h"
#include "base/error.h"

namespace llamacore {
namespace {

MatmulVariant matvec(const char* name, int tokens, int depth) {
  const std::string defines =
      text("#define TOKENS ", tokens, "\n#define PANELS 2\n#define DEPTH ", depth, "\n");
  return {name, {"matvec", MATVEC_THREADS, defines}, tokens, PANEL_ROWS, MatmulVariant::kAnyInput};
}

// Two groups fit a multiprocessor only if a slice's weights and inputs take few registers.
MatmulVariant mma_matvec(const char* name, int tokens, const TileFormat& format) {
  const int threads = 512, groups = tokens == 1 && format.bits < 8 ? 2 : 1;
  // Scattered reads of a codebook are faster in shared memory, but a large one would crowd out a long input.
  const int bytes = format.index_bits != 0 ? (format.bits == 3 ? 4 : 8) << format.index_bits : 0;
  const int codebook = tokens == 1 && bytes <= 4096 ? bytes : 0;
  const std::string defines = text("#define TOKENS ", tokens, "\n#define SHARED_CODEBOOK ", codebook, "\n");
  return {name,
          {"mma_matvec", threads, defines, true, 0, groups},
          tokens,
          PANEL_ROWS,
          tokens == 1 ? MatmulVariant::kAnyInput : MatmulVariant::kF16Input,
          MATVEC_MOST_PAIRS,
          MATVEC_SHARED_BYTES - codebook};
}

MatmulVariant wgmma(const char* name, int tokens, int groups) {
  constexpr int kWarps = 8, kStages = 6;
  const std::string defines =
      text("#define TOKENS ", tokens, "\n#define STAGES ", kStages, "\n#define PENDING ", groups == 1, "\n");
  return {name,
          {"wgmma_matmul", kWarps * LANES, defines, true, kStages * tokens * (TILE_COLS * 2 + 8), groups},
          tokens,
          kWarps * PANEL_ROWS,
          MatmulVariant::kWarpgroupInput};
}

// It has as many warpgroups as leave each the registers for a slice's weights.
MatmulVariant wgmma_split(const char* name, const TileFormat& format) {
  constexpr int kTokens = 32, kStages = 8;
  const int warpgroups = format.bits > 8 ? 2 : format.bits == 8 ? 3 : 4;
  const std::string defines = text("#define TOKENS ", kTokens, "\n#define STAGES ", kStages, "\n");
  return {name,
          {"wgmma_split", (4 * warpgroups + 1) * LANES, defines, true,
           kStages * kTokens * (TILE_COLS * 4 + 8), 1},
          kTokens,
          4 * PANEL_ROWS,
          MatmulVariant::kWarpgroupInput,
          warpgroups};
}

// The same source, compiled with the device's own instructions.
template <class Variant>
Variant across_simd(Variant variant) {
  variant.name += ", SIMD groups", variant.program.tuned = true;
  if constexpr (requires { variant.fold; }) variant.fold.tuned = true;
  return variant;
}

MatmulVariant mma(const char* name, int tokens, bool split) {
  constexpr int kPairs = 2;
  const int threads = split ? 256 : 128;
  const std::string defines =
      text("#define TOKENS ", tokens, "\n#define PAIRS ", kPairs, "\n#define SPLIT ", split, "\n");
  return {name,
          {"mma_matmul", threads, defines, true},
          tokens,
          (split ? 1 : threads / LANES) * kPairs * PANEL_ROWS,
          MatmulVariant::kF16Input};
}

}  // namespace

std::vector<MatmulVariant> matmul_variants(size_t bucket, const TileFormat& format,
                                           const DeviceInfo& device) {
  // A CPU device such as PoCL has no latency to hide, and compiles unrolled code slowly.
  const int depth = format.bits > 8 || !device.gpu ? 1 : 2;
  const MatmulVariant one = matvec("one token", 1, depth), four = matvec("four tokens", 4, 1);
  const MatmulVariant tiles{
      "tiles", {"matmul", 128, "#define TOKENS 64\n"}, 64, 64, MatmulVariant::kWeightedInput};
  std::vector variants = bucket == 0   ? std::vector{one, four, tiles}
                         : bucket == 1 ? std::vector{four, one, tiles}
                                       : std::vector{tiles, four, one};
  const auto prefer = [&](const MatmulVariant& variant) { variants.insert(variants.begin(), variant); };

  if (bucket < 2 && device.simd_sums) prefer(across_simd(variants[0]));
  if (bucket >= 2 && device.simd_matrices)
    prefer({"SIMD matrices",
            {"simd_matmul", 128, "#define TOKENS 32\n", true},
            32,
            64,
            MatmulVariant::kWeightedInput});
  if (!device.tensor_cores || format.bits > 16) return variants;
  if (bucket < 2) prefer(mma_matvec("tensor cores, 8 tokens", 8, format));
  if (bucket == 0) prefer(mma_matvec("tensor cores, one token", 1, format));
  if (bucket == 2 || bucket == 3) prefer(mma("tensor cores, 32 tokens", 32, true));
  if (bucket >= 3) prefer(mma("tensor cores", 64, false));
  if (!device.warpgroups) return variants;
  if (bucket == 2) prefer(wgmma_split("warpgroups, 32 tokens", format));
  if (bucket == 3) prefer(wgmma("warpgroups, 64 tokens", 64, format.bits > 8 ? 1 : 2));
  if (bucket == 4) prefer(wgmma("warpgroups", format.bits > 8 ? 64 : 128, 1));
  return variants;
}

int MatmulVariant::most_blocks(int all_tokens, int cols) const {
  if (scratch_bytes == 0) return span;
  const int slices = ceil_div(cols, 2 * TILE_COLS), width = std::min(all_tokens, tokens);
  const int input_bytes = 8 * width + (reads == kAnyInput ? 4 * TILE_COLS : 0);
  return std::clamp<int>((scratch_bytes / slices - input_bytes) / (8 * PANEL_ROWS * width), 0, span);
}

std::string router_options(const Router& router) {
  if (router.is_plain()) return {};
  return text("#define SIGMOID ", router.sigmoid, "\n#define NORMALIZED ", router.normalized,
              "\n#define BIASED ", !router.bias.empty(), "\n#define GROUPS ", router.groups,
              "\n#define USED_GROUPS ", router.used_groups, "\n#define GROUP_BEST ", router.group_best, "\n");
}

std::string delta_options(const DeltaRule& net) {
  return text("#define SIZE ", net.head_size, "\n#define TAPS ", net.taps, "\n",
              net.grouped ? "#define GROUPED 1\n" : "",
              net.gate == Activation::kSigmoid ? "#define SIGMOID_GATE 1\n" : "");
}

HeadShape::HeadShape(const Attention& attention, CacheTypes types)
    : key_size(round_up(attention.key_size, kCacheBlock)),
      value_size(round_up(attention.value_size, kCacheBlock)),
      key_bits(static_cast<int>(types.keys)),
      value_bits(static_cast<int>(types.values)),
      group(attention.heads / attention.kv_heads),
      latent(attention.latent),
      sparse(attention.sparse) {}

std::string HeadShape::defines(const DeviceInfo& device) const {
  if (!device.gpu) return {};
  return text("#define KEY_SIZE ", key_size, "\n#define VALUE_SIZE ", value_size, "\n#define KEY_BITS ",
              key_bits, "\n#define VALUE_BITS ", value_bits, "\n");
}

std::vector<AttentionVariant> attention_variants(bool many, const HeadShape& shape,
                                                 const DeviceInfo& device) {
  many = many && !shape.sparse;  // whose tiles have one token
  const auto variant = [&](std::string name, AttentionVariant::Kind kind, Program program, int queries) {
    const int segment = kind == AttentionVariant::kPortable ? 256 : 128;
    const std::string segments = text("#define SEGMENT ", segment, "\n#define TOP_WEIGHT ",
                                      kind == AttentionVariant::kPortable ? "1.0F\n" : "0x1p14F\n");
    const Program fold{"fold_segments", device.gpu ? 256 : 32, segments, program.tuned};
    program.defines += text(segments, shape.defines(device));
    return AttentionVariant{std::move(name), kind, std::move(program), fold, queries, segment};
  };
  const auto plain = [&](int queries) {
    const int room = shape.latent ? 5120 / (shape.key_size + shape.value_size) : 4096 / shape.key_size;
    queries = std::min<int>({queries, MOST_QUERIES, room});
    const int ahead = !device.gpu ? 1 : queries > 2 ? 4 : 16;
    const std::string defines =
        text("#define QUERIES ", queries, "\n#define KEYS_AHEAD ", ahead, "\n",
             shape.latent ? "#define LATENT 1\n" : "", shape.sparse ? "#define SPARSE 1\n" : "");
    return variant(text(queries, " queries"), AttentionVariant::kPortable, {"attend", 128, defines}, queries);
  };
  std::vector variants{plain(device.gpu ? shape.group : 2), plain(1)};
  const auto prefer = [&](const AttentionVariant& better) { variants.insert(variants.begin(), better); };

  if (many && device.gpu) prefer(plain(8));
  if (!many && device.simd_sums) prefer(across_simd(variants[0]));
  // Only the portable kernel has latent and sparse attention.
  const int size = std::max(shape.key_size, shape.value_size);
  if (!device.tensor_cores || shape.latent || shape.sparse || size > 256) return variants;
  prefer(
      many ? variant("tensor cores", AttentionVariant::kManyOnTensorCores, {"mma_attend", 128, {}, true}, 64)
           : variant("tensor cores, 8 queries", AttentionVariant::kFewOnTensorCores,
                     {"mma_decode", 256, {}, true, 0, size > 128 ? 1 : 2}, MOST_QUERIES));
  return variants;
}

}  // namespace llamacore
