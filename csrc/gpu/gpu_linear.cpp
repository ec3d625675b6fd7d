// The GPU back end's matmuls.
#include <algorithm>
#include <limits>
#include <utility>

#include "base/bits.h"
#include "gpu/gpu_backend.h"

namespace llamacore {
namespace {

constexpr int kMostOperands = 3;
constexpr int kDequantizedFloats = 1 << 24;  // of the weights, for one call of `sgemm`
constexpr int kMostGroupTokens = 128 + 8;
constexpr unsigned kPrefetchedBytes = 64 << 10;  // for each multiprocessor, of the next matvec's weights

// The activations that a matmul kernel can fuse.
std::optional<Gate> gate_for(Activation activation) {
  constexpr float kNoLimit = std::numeric_limits<float>::infinity();
  if (activation.kind == Activation::kSilu) return Gate{1, 0, kNoLimit, 0};
  if (activation.kind == Activation::kGelu) return Gate{1.5957691F, 0.071354816F, kNoLimit, 0};
  if (activation.kind == Activation::kClampedSilu) return Gate{1.702F, 0, activation.c, 1};
  return {};
}

}  // namespace

// Large tiles are the fastest, unless they are too few to keep the device busy.
const GpuBackend::MatmulChoice& GpuBackend::select_matmul(const Matrix& matrix, int tokens, int all_tokens,
                                                          int all_rows) const {
  const std::scoped_lock lock(mutex_);
  const auto& matmuls = formats_.at(matrix.format->type()).matmuls;
  size_t index = std::ranges::lower_bound(kBucketTokens, tokens) - kBucketTokens.begin();
  const auto idles = [&](const MatmulVariant& variant) {
    const int64_t groups =
        int64_t{ceil_div(all_rows, 2 * variant.side_rows)} * ceil_div(tokens, variant.tokens);
    return variant.tokens >= kBucketTokens.back() && 2 * groups < info_.units;
  };
  while (index > 1 && idles(matmuls[index].variant)) --index;
  while (matmuls[index].variant.most_blocks(all_tokens, matrix.cols) == 0) ++index;
  return matmuls[index];
}

Rows GpuBackend::normed(Prepared& prepared) {
  if (const Input in = prepared.in; in.norm != nullptr) {
    prepared.in = temporary(kNormed, in.rows.count, in.rows.width);
    norm(prepared.in.rows, *in.norm, in.rows);
  }
  return prepared.in.rows;
}

bool GpuBackend::uses_sgemm(const Routing& routing) const {
  return sgemm_ && routing.kind == ROUTE_NONE && routing.tokens > kBucketTokens[1];
}

void GpuBackend::multiply_with_sgemm(const Operand& operand, Rows in) {
  const Matrix& matrix = *operand.weight;
  const int step = std::max(1, kDequantizedFloats / matrix.cols);
  for (int first = 0; first < matrix.rows; first += step) {
    const Rows weights = temporary(kFloats, std::min(step, matrix.rows - first), matrix.cols);
    dequantize_rows(weights, matrix, first, nullptr);
    device_.sgemm({operand.out.memory, in.memory, weights.memory, operand.out.offset + first, in.offset,
                   in.count, weights.count, matrix.cols, matrix.rows, operand.add});
  }
  if (operand.bias != nullptr) add(operand.out, {nullptr, 0, matrix.rows, operand.bias});
}

// Each step has the same order of matrices, so a launch learns which one follows it from the step before.
// Prefetching that one is known to pay only on Hopper, with overlapped launches.
void GpuBackend::link_matvec(std::shared_ptr<const Resident> weights, MatmulArgs& args,
                             const MatmulVariant& variant) {
  args.next = weights->next;
  const unsigned run = args.span * (args.panel_bytes / 16);  // a group has two
  const unsigned length = std::min<unsigned>(run, kPrefetchedBytes / 32 / variant.program.least_groups);
  if (last_matvec_ && last_matvec_->memory == weights->memory && (args.gated == 0 || args.b.buffer == 0)) {
    last_matvec_->next = {
        args.a.start,
        args.gated != 0 ? args.b.start : args.a.start + length,
        args.gated != 0 ? run : 2 * run,
        length,
        static_cast<unsigned>(std::min<size_t>(weights->memory->bytes / 16, UINT32_MAX / 2)),
        ceil_div(args.a.blocks + args.b.blocks + args.c.blocks, args.span)};
  }
  last_matvec_ = std::move(weights);
}

// The two buffers that a variant reads its input from. Makes them unless an earlier launch has.
std::array<DeviceMemory*, 2> GpuBackend::input_for(const MatmulVariant& variant, Prepared& prepared,
                                                   DeviceMemory* routes, MatmulArgs& args) {
  const Rows in = prepared.in.rows;
  DeviceMemory* weights = prepared.in.norm != nullptr ? vector(prepared.in.norm->weight) : nullptr;
  if (variant.reads == MatmulVariant::kAnyInput ||
      (variant.reads == MatmulVariant::kWeightedInput && weights == nullptr))
    return {in.memory, weights};
  const bool made = std::exchange(prepared.made, variant.reads) == variant.reads;
  if (variant.reads == MatmulVariant::kWeightedInput) {
    DeviceMemory *weighted = temporary(kNormed, in.count, in.width).memory,
                 *factors = temporary(kScales, in.count, 1).memory;
    if (!made)
      launch(device_.kernel({"norm_input", MATVEC_THREADS}), in.count, 1,
             {weighted, factors, in.memory, weights}, args);
    args.in = 0;
    return {weighted, factors};
  }
  const int slices = ceil_div(args.tiles, 2), room = args.tokens + kMostGroupTokens;
  DeviceMemory *halves = temporary(kF16Input, room, slices * TILE_COLS).memory,
               *scales = temporary(kScales, room, 2 * slices).memory;
  if (!made) {
    const char* layout = variant.reads == MatmulVariant::kWarpgroupInput ? "#define WARPGROUPS 1\n" : "";
    launch(device_.kernel({"mma_input", 8 * LANES, layout, true}), ceil_div(args.tokens, 8), slices,
           {halves, scales, in.memory, weights, routes}, args);
  }
  return {halves, scales};
}

// One launch, for up to three operands of one format.
void GpuBackend::multiply(std::span<const Operand> operands, Prepared& prepared, const Gate* gate,
                          const Routing& routing) {
  if (routing.tokens == 0) return;
  if (uses_sgemm(routing)) {
    for (const Operand& operand : operands) multiply_with_sgemm(operand, normed(prepared));
    return;
  }
  const Matrix& matrix = *operands[0].weight;
  const int count = operands[0].out.count;
  int all_rows = 0;
  for (const Operand& operand : operands) all_rows += operand.weight->rows;
  const int usual_tokens = routing.kind == ROUTE_EACH ? 1
                           : routing.kind == ROUTE_NONE
                               ? count
                               : std::max(2, count / routing.experts * 3 / 2);  // busy ones matter most
  const MatmulChoice& choice = select_matmul(matrix, usual_tokens, count, all_rows * routing.experts);
  const MatmulVariant& variant = choice.variant;
  if (prepared.in.norm != nullptr && !prepared.in.norm->is_rms_of(matrix.cols)) normed(prepared);
  const Input in = prepared.in;

  MatmulArgs args{};
  std::array<DeviceMemory*, kMostOperands> weights{}, biases{}, outs{};
  const std::array targets{&args.a, &args.b, &args.c};
  for (size_t i = 0; const Operand& operand : operands) {
    const int rows = operand.weight->rows;
    const int blocks = gate == nullptr ? ceil_div(rows, 2 * variant.side_rows)
                       : i == 0        ? ceil_div(rows, variant.side_rows)
                                       : 0;
    const Resident& resident = *operand.weight->resident;
    const auto buffer =
        std::min<size_t>(std::ranges::find(weights, resident.memory.get()) - weights.begin(), i);
    *targets[i] = {rows,
                   blocks,
                   at(operand.out),
                   resident.start,
                   static_cast<int>(buffer),
                   operand.bias != nullptr ? 1 : 0,
                   operand.add ? 1 : 0,
                   resident.f16_scale};
    weights[buffer] = resident.memory.get(), biases[i] = operand.bias;
    outs[i++] = blocks != 0 ? operand.out.memory : nullptr;
  }
  if (gate != nullptr) args.gated = 1, args.gate = *gate;
  args.cols = matrix.cols, args.tiles = ceil_div<int>(matrix.cols, TILE_COLS);
  args.panel_bytes = static_cast<unsigned>(matrix.resident->tiles->panel_bytes(matrix.cols));
  const bool unaligned = routing.kind == ROUTE_SORTED && variant.reads == MatmulVariant::kWarpgroupInput;
  const auto [routes, token_tiles] = tile_tokens(routing, variant.tokens - (unaligned ? 8 : 0));
  args.tokens = count, args.token_tiles = token_tiles;
  args.in = at(in.rows), args.routing = routing.kind;
  args.share = routing.share, args.listed = routing.listed ? 1 : 0;
  if (in.norm != nullptr) args.normed = 1, args.epsilon = in.norm->epsilon;

  const auto [input, beside] = input_for(variant, prepared, routes, args);
  const int blocks = args.a.blocks + args.b.blocks + args.c.blocks;
  // Whole waves of equal groups.
  const int wave = std::max(1, variant.program.least_groups * info_.units / token_tiles);
  args.span = ceil_div(blocks, wave * ceil_div(blocks, wave * variant.most_blocks(count, matrix.cols)));
  if (variant.scratch_bytes != 0 && routing.kind == ROUTE_NONE && info_.warpgroups) {
    link_matvec(matrix.resident, args, variant);
  } else {
    last_matvec_ = nullptr;
  }
  launch(*choice.kernel, static_cast<size_t>(ceil_div(blocks, args.span)) * args.token_tiles, 1,
         {weights[0], weights[1], weights[2], biases[0], biases[1], biases[2], outs[0], outs[1], outs[2],
          routes, input, beside},
         args);
}

void GpuBackend::linear(std::initializer_list<Matmul> matmuls, Input in) {
  std::vector<Operand> operands;
  for (const Matmul& matmul : matmuls) {
    if (matmul.linear)
      operands.push_back({matmul.out, matmul.linear.weight, vector(matmul.linear.bias), matmul.add});
  }
  Prepared prepared{in};
  for (std::span rest = operands; !rest.empty();) {
    const Format* format = rest[0].weight->format;
    const auto others =
        std::ranges::partition(rest, [&](const Operand& o) { return o.weight->format == format; });
    const size_t count = std::min<size_t>(rest.size() - others.size(), kMostOperands);
    multiply(rest.first(count), prepared, nullptr, {.tokens = in.rows.count});
    rest = rest.subspan(count);
  }
}

void GpuBackend::gate(const Operand& gate, const Operand& up, Activation activation, Prepared& prepared,
                      const Routing& routing) {
  const std::optional<Gate> fused = gate_for(activation);
  if (fused && gate.weight->format == up.weight->format && !uses_sgemm(routing))
    return multiply(std::array{gate, up}, prepared, &*fused, routing);
  const Rows by = temporary(kSecond, up.out.count, up.out.width);
  multiply(std::array{Operand{by, gate.weight, gate.bias}}, prepared, nullptr, routing);
  multiply(std::array{up}, prepared, nullptr, routing);
  modulate(up.out, activation, by);
}

void GpuBackend::glu(Rows out, const FeedForward& ffn, Activation activation, Input in) {
  if (!ffn.up) {
    linear({{out, ffn.gate}}, in);
    return apply(out, activation);
  }
  Prepared prepared{in};
  gate({out, ffn.gate.weight, vector(ffn.gate.bias)}, {out, ffn.up.weight, vector(ffn.up.bias)}, activation,
       prepared, {.tokens = out.count});
}

}  // namespace llamacore
