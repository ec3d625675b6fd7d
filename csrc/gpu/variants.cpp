#include "gpu/variants.h"

#include <algorithm>

#include "base/bits.h"
#include "base/error.h"
#include "gpu/kernels/args.h"

namespace llamacore {
namespace {

MatmulVariant matvec(const char* name, int tokens, int depth, const char* option) {
  const std::string defines =
      text("#define TOKENS ", tokens, "\n#define PANELS 2\n#define DEPTH ", depth, "\n", option);
  return {name, {"matvec", MATVEC_THREADS, defines}, tokens, PANEL_ROWS, MatmulVariant::kAnyInput};
}

MatmulVariant dot_matvec() {
  return {"byte dots",
          {"dot_matvec", 512, "#define LEAST_GROUPS 2\n", true},
          1,
          PANEL_ROWS,
          MatmulVariant::kRoundedInput};
}

MatmulVariant wgmma(const char* name, int tokens, int groups_per_unit) {
  constexpr int kWarps = 8, kStages = 4;
  const std::string defines = text("#define TOKENS ", tokens, "\n#define STAGES ", kStages,
                                   "\n#define LEAST_GROUPS ", groups_per_unit, "\n");
  return {name,
          {"wgmma_matmul", (kWarps + 1) * LANES, defines, true, kStages * tokens * TILE_COLS * 2},
          tokens,
          kWarps * PANEL_ROWS,
          MatmulVariant::kWarpgroupInput};
}

// The same source, compiled with the device's own instructions.
template <class Variant>
Variant across_simd(Variant variant) {
  variant.name += ", SIMD groups", variant.program.tuned = true;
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
  const char* option = device.invariant() ? kInvariant : "";
  const MatmulVariant one = matvec("one token", 1, depth, option);
  const MatmulVariant four = matvec("four tokens", 4, 1, option);
  const MatmulVariant tiles{"tiles",
                            {"matmul", 128, text("#define TOKENS 64\n", option)},
                            64,
                            64,
                            device.invariant() ? MatmulVariant::kWeightedInput : MatmulVariant::kNormedInput};
  std::vector variants = bucket == 0   ? std::vector{one, four, tiles}
                         : bucket == 1 ? std::vector{four, one, tiles}
                                       : std::vector{tiles, four, one};
  const auto prefer = [&](const MatmulVariant& variant) { variants.insert(variants.begin(), variant); };

  // As on the CPU, 8-bit weights are not multiplied with 8-bit inputs, whose error would be the larger.
  if (bucket == 0 && device.byte_dots && format.bits < 8) prefer(dot_matvec());
  if (bucket < 2 && device.simd_sums && !variants[0].program.tuned) prefer(across_simd(variants[0]));
  if (bucket >= 2 && device.simd_matrices)
    prefer({"SIMD matrices",
            {"simd_matmul", 128, "#define TOKENS 32\n", true},
            32,
            64,
            MatmulVariant::kWeightedInput});
  if (!device.tensor_cores || format.bits > 16) return variants;
  if (bucket == 1) prefer(mma("tensor cores, 8 tokens", 8, true));
  if (bucket == 2 || bucket == 3) prefer(mma("tensor cores, 32 tokens", 32, true));
  if (bucket == 3 && device.warpgroups) prefer(wgmma("warpgroups, 64 tokens", 64, format.bits > 8 ? 1 : 2));
  if (bucket == 4) prefer(mma("tensor cores", format.bits > 8 ? 64 : 128, false));
  if (bucket == 4 && device.warpgroups) prefer(wgmma("warpgroups", 128, 1));
  return variants;
}

int most_matvec_pairs(const TileFormat& format, int cols) {
  const int slices = ceil_div(cols, 2 * TILE_COLS), chunk_bytes = 32 + 4 * (1 + format.parts);
  return std::clamp<int>((MATVEC_SHARED_BYTES / slices - 8 * chunk_bytes) / (8 * PANEL_ROWS), 0,
                         MATVEC_MOST_PAIRS);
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
  // Only the portable kernel has latent and sparse attention. Sparse tiles have one token.
  const bool portable = shape.latent || shape.sparse, segmented = device.invariant() || portable;
  many = many && !shape.sparse;
  const auto plain = [&](int queries) {
    const int room = shape.latent ? 5120 / (shape.key_size + shape.value_size) : 4096 / shape.key_size;
    queries = std::min<int>({queries, MOST_QUERIES, room});
    const int ahead = !device.gpu ? 1 : queries > 2 ? 4 : 16;
    const std::string defines =
        text("#define QUERIES ", queries, "\n#define KEYS_AHEAD ", ahead, "\n", shape.defines(device),
             segmented ? kInvariant : "", shape.latent ? "#define LATENT 1\n" : "",
             shape.sparse ? "#define SPARSE 1\n" : "");
    return AttentionVariant{.name = text(queries, " queries"),
                            .program = {segmented ? "attend" : "split_attend", 128, defines},
                            .queries = queries,
                            .reads_f16 = false,
                            .segmented = segmented};
  };
  const bool on_tensor_cores =
      device.tensor_cores && !portable && shape.key_size <= 256 && shape.value_size <= 256;
  if (!many && on_tensor_cores)
    return {{"tensor cores, 8 queries", {"mma_decode", 128, shape.defines(device), true}, 8, false, true, 2},
            plain(shape.group),
            plain(1)};
  if (!many && device.simd_sums) return {across_simd(plain(shape.group)), plain(shape.group), plain(1)};
  if (!many || !device.gpu) return {plain(device.gpu ? shape.group : 2), plain(1)};
  std::vector variants{plain(8), plain(shape.group), plain(1)};
  if (on_tensor_cores)
    variants.insert(variants.begin(),
                    {"tensor cores", {"mma_attend", 128, shape.defines(device), true}, 64, true, true});
  return variants;
}

}  // namespace llamacore
