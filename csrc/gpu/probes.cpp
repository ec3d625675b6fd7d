#include "gpu/probes.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>

#include "base/bits.h"
#include "base/error.h"
#include "gpu/device.h"
#include "model/single_ops.h"
#include "sample/shortlist.h"

namespace llamacore {
namespace {

// Inputs that are rounded to 8 bits on both sides stay well within the second. A wrong index does not.
constexpr double kFloatError = 0.004, kQuantizedError = 0.04;
// A kernel that sums in float16 is close enough on small numbers. With inputs of this size it overflows.
constexpr float kLarge = 1 << 24;

// The tokens of two sequences in each step of a recurrent layer. Each kernel starts a text, and goes on from
// the state that another has left.
constexpr int kRecurrentTokens = 26;
std::vector<std::vector<int>> recurrent_steps() { return {{1, 0}, {18, 2}, {1, 1}, {2, 1}}; }

// Owns what a problem is made of.
class Problem {
 public:
  std::vector<float> numbers(size_t count) {
    std::vector<float> out(count);
    for (float& x : out) x = static_cast<float>(next() >> 8) * 0x1p-23F - 1;
    return out;
  }

  Rows rows(int count, int width, float radius = 1, float centre = 0) {
    std::vector<float>& out = floats_.emplace_back(numbers(static_cast<size_t>(count) * width));
    for (float& x : out) x = centre + radius * x;
    return {out.data(), count, width};
  }

  // Random bytes are a valid block if its scales are sane. So the high bits are fixed in every byte that
  // holds a scale's exponent in some format.
  Linear linear(const Format& format, int rows, int cols) {
    std::vector<uint8_t>& bytes = bytes_.emplace_back(rows * format.bytes(cols));
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(next() >> 24);
    for (size_t block = 0; block < bytes.size(); block += format.block_bytes) {
      if (format.type() == Type::kMXFP4) bytes[block] = 122 + bytes[block] % 4;
      for (const int at : format.type() == Type::kMXFP4
                              ? std::vector<int>()
                              : std::vector{1, 3, format.block_bytes - 3, format.block_bytes - 1}) {
        const int top = format.block_values == 1 ? 0x3C : format.block_values == 32 ? 0x20 : 0x10;
        if (at > 0 && at < format.block_bytes)
          bytes[block + at] = static_cast<uint8_t>((bytes[block + at] & 0x81) | top);
      }
    }
    return {&matrices_.emplace_back(Matrix{{}, &format, rows, cols, bytes.data(), nullptr}), numbers(rows)};
  }

  // A matrix for each of some experts or heads, loaded for `tested`.
  std::vector<Linear> stack(Backend& tested, int count, int rows, int cols) {
    std::vector<Linear> all(count);
    Stack matrices;
    for (Linear& each : all) matrices.push_back((each = linear(format_named("F32"), rows, cols)).weight);
    SingleOps(tested).load({matrices});
    return all;
  }

  void keep(Rows results) {
    results_.append(reinterpret_cast<const char*>(results.data), sizeof(float) * results.size());
  }
  // Of all that was kept, and of all that a tested back end gave in a comparison.
  uint64_t bits() const { return hash_of(results_); }

  // Calls run(ops, out) for both back ends, from the same `out`.
  template <class Run>
  void compare(Backend& tested, Backend& reference, int count, int width, double bound, const Run& run) {
    std::vector<float> ours = numbers(static_cast<size_t>(count) * width), theirs = ours;
    run(SingleOps(tested), Rows{ours.data(), count, width});
    run(SingleOps(reference), Rows{theirs.data(), count, width});
    keep({ours.data(), count, width});
    for (size_t first = 0; first < ours.size(); first += width) {
      double error = 0, size = 0;
      for (size_t i = first; i < first + width; ++i)
        error += std::pow(ours[i] - theirs[i], 2), size += std::pow(theirs[i], 2);
      if (!(error <= bound * bound * size))
        fail<DeviceError>("its results differ from the CPU's by ", std::sqrt(error / size), " of their size");
    }
  }

  // The same for a recurrent layer, without drafts and then going on from before rejected ones.
  template <class Run>
  void compare_steps(Backend& tested, Backend& reference, int width, const Run& run) {
    for (const int drafts : {0, 2}) {
      compare(tested, reference, kRecurrentTokens, width, kFloatError,
              [&](const SingleOps& t, Rows out) { run(t.rejecting(drafts), out); });
    }
  }

 private:
  uint32_t next() {
    return static_cast<uint32_t>((state_ = state_ * 6364136223846793005U + 1442695040888963407U) >> 32);
  }

  uint64_t state_ = 1;
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<uint8_t>> bytes_;
  std::deque<Matrix> matrices_;
  std::string results_;
};

// It picks enough of check_attention's window for two segments. The CPU rounds the queries of a quantized
// cache to 8 bits, so there the blocks that are to be picked stand out.
SparseInputs sparse_problem(Problem& p, const Rope& rope, int tokens, CacheTypes types) {
  const int size = round_up(2 * static_cast<int>(rope.frequencies.size()), kCacheBlock) + kCacheBlock;
  Indexer indexer{
      .cache = {}, .heads = 2, .block = 4, .picked = 66, .q_norm = {}, .k_norm = {}, .rope = rope};
  indexer.cache.heads = indexer.cache.kv_heads = indexer.cache.owner = 1, indexer.cache.value_size = size;
  indexer.cache.rope = 1;  // which is empty
  indexer.q_norm = indexer.k_norm = {p.numbers(size), 1e-5F, false, {}};
  const Rows queries = p.rows(tokens, indexer.heads * size), keys = p.rows(tokens, size);
  for (int token = 0; token < tokens && types.values != CacheType::kF16; ++token) {
    const int block = token / indexer.block;
    const bool picked = block == 0 || (block >= 12 && block < 11 + indexer.picked);
    std::fill_n(keys[token] + size - kCacheBlock, kCacheBlock, picked ? 50.0F : -50.0F);
    std::fill_n(queries[token] + size - kCacheBlock, kCacheBlock, 50.0F);
  }
  return {indexer, queries, keys};
}

}  // namespace

void check_rows(Backend& tested, Backend& reference) {
  Problem p;
  const Rows in = p.rows(3, 300), large = p.rows(3, 300, kLarge);
  const Norm norm{p.numbers(300), 1e-5F, true, p.numbers(300)}, head_norm{p.numbers(100), 1e-5F, false, {}};
  p.compare(tested, reference, 3, 300, kFloatError,
            [&](const SingleOps& t, Rows out) { t.norm(out, norm, large); });
  p.compare(tested, reference, 3, 300, kFloatError, [&](const SingleOps& t, Rows out) {
    t.norm(out, head_norm);
    t.apply(out, {Activation::kCap, 0.7F});
  });
  for (uint8_t kind = 0; kind <= Activation::kReluSquared; ++kind) {
    const Activation activation{static_cast<Activation::Kind>(kind), 0.7F};
    p.compare(tested, reference, 3, 300, kFloatError,
              [&](const SingleOps& t, Rows out) { t.modulate(out, activation, in); });
  }
}

void check_norm(Backend& tested, Backend& reference, const Norm& shape) {
  Problem p;
  const auto width = static_cast<int>(shape.weight.size());
  const Norm norm{p.numbers(width), 1e-5F, false, {}, shape.groups};
  p.compare(tested, reference, 2, width, kFloatError,
            [&](const SingleOps& t, Rows out) { t.norm(out, norm); });
}

// The second row has a NaN, a tie that goes to the earlier run, and its best logit in a last run that is
// short.
void check_shortlist(Backend& tested) {
  constexpr int kRun = Shortlist::kRun, kWidth = 40 * kRun + 3, kListed = 3;
  Problem p;
  const Rows logits = p.rows(2, kWidth, 1, -9), sent = tested.rows(Scratch::kX, 2, kWidth);
  logits[1][36 * kRun + 77] = -NAN, logits[1][kWidth - 1] = -1,
                        logits[1][5 * kRun + 127] = logits[1][37 * kRun] = -2;
  tested.upload(sent, logits.data);
  const Rows listed = p.rows(2, kListed * Shortlist::kListedRun);
  tested.download(listed.data, tested.shortlist(sent, kListed));
  const Shortlist list({listed[1], static_cast<size_t>(listed.width)}, kWidth);
  for (int place = 0; place < kListed * kRun; ++place) {
    const int token = std::array{5, 36, 40}[place / kRun] * kRun + place % kRun;
    const float wanted = token < kWidth ? logits[1][token] : -INFINITY, found = list.logits()[place];
    if (list.place_of(token) != place || (std::isnan(wanted) ? !std::isnan(found) : found != wanted))
      fail<DeviceError>("it picked other logits");
  }
}

void check_gather(Backend& tested, Backend& reference, const Format& format) {
  Problem p;
  const Matrix& table = *p.linear(format, 20, 512).weight;
  SingleOps(tested).load({Stack{&table}});
  p.compare(tested, reference, 3, 512, kFloatError,
            [&](const SingleOps& t, Rows out) { t.gather(out, table, std::array{19, 0, 9}); });
}

void check_matmuls(Backend& tested, Backend& reference, const Format& format, int tokens) {
  constexpr int kRows = 75;
  const int cols = round_up(1027, format.block_values);
  Problem p;
  const FeedForward ffn{p.linear(format, kRows, cols), p.linear(format, kRows, cols), {}};
  const Rows in = p.rows(tokens, cols), large = p.rows(std::min(tokens, 16), cols, kLarge);
  const Norm norm{p.numbers(cols), 1e-5F, false, {}};
  const double bound = format.block_values == 1 ? kFloatError : kQuantizedError;
  SingleOps(tested).load({Stack{ffn.gate.weight}, Stack{ffn.up.weight}});  // into one buffer, as in a model
  p.compare(tested, reference, tokens, kRows, bound,
            [&](const SingleOps& t, Rows out) { t.linear(out, ffn.gate, {norm, in}, true); });
  p.compare(tested, reference, tokens, kRows, 2 * bound,
            [&](const SingleOps& t, Rows out) { t.glu(out, ffn, {Activation::kSilu, 0}, in); });
  p.compare(tested, reference, large.count, kRows, bound,
            [&](const SingleOps& t, Rows out) { t.linear(out, ffn.gate, large, false); });
}

// The rows are long enough for a slice to have two chunks.
uint64_t matmul_bits(Backend& tested, const Format& format) {
  constexpr int kRows = 16;
  const int cols = round_up(1100, format.block_values);
  Problem p;
  const FeedForward ffn{p.linear(format, kRows, cols), p.linear(format, kRows, cols), {}};
  const Rows in = p.rows(1, cols), out = p.rows(2, kRows);
  const Norm norm{p.numbers(cols), 1e-5F, false, {}};
  const SingleOps ops(tested);
  ops.load({Stack{ffn.gate.weight}, Stack{ffn.up.weight}});
  ops.linear(out.part(0, 1), ffn.gate, {norm, in}, true);
  ops.glu(out.part(1, 2), ffn, {Activation::kGelu, 0}, in);
  p.keep(out);
  return p.bits();
}

void check_experts(Backend& tested, Backend& reference, const Router& router) {
  constexpr int kWidth = 24;
  const int members = std::max(router.group_best, ceil_div(35, router.groups)),
            count = members * router.groups;
  Problem p;
  Experts experts;
  experts.used = std::min(7, members * router.used_groups), experts.scales = p.numbers(count);
  experts.router = router;
  if (!router.bias.empty()) experts.router.bias = p.numbers(count);
  experts.each.resize(count);
  for (const auto part : {&FeedForward::gate, &FeedForward::up, &FeedForward::down}) {
    for (size_t e = 0; Linear& linear : p.stack(tested, count, kWidth, kWidth))
      experts.each[e++].*part = std::move(linear);
  }
  for (const int tokens : {1, 40}) {
    const Rows scores = p.rows(tokens, count), in = p.rows(tokens, kWidth);
    p.compare(tested, reference, tokens, kWidth, kFloatError,
              [&](const SingleOps& t, Rows out) { t.experts(out, experts, scores, in); });
  }
}

void check_linear_heads(Backend& tested, Backend& reference) {
  constexpr int kHeads = 3, kRows = 20, kCols = 36, kRest = 5;
  Problem p;
  std::vector<Linear> heads = p.stack(tested, kHeads, kRows, kCols);
  for (Linear& head : heads) head.bias = {};
  for (const int tokens : {1, 3}) {
    const Rows in = p.rows(tokens, kHeads * (kCols + kRest));
    p.compare(tested, reference, tokens, kHeads * (kRows + kRest), kFloatError,
              [&](const SingleOps& t, Rows out) { t.linear_heads(out, heads, in); });
  }
}

// The window has shifted, and is long enough to be split.
uint64_t check_attention(Backend& tested, Backend& reference, const Attention& shape, CacheTypes types,
                         int queries) {
  constexpr int kTokens = 330;
  Problem p;
  Attention a;
  a.kv_heads = 1, a.key_size = shape.key_size, a.value_size = shape.value_size;
  a.heads = shape.heads / shape.kv_heads, a.latent = shape.latent, a.sparse = shape.sparse;
  a.scale = 4 / std::sqrt(static_cast<float>(a.query_size())), a.cap = 30, a.sinks = p.numbers(a.heads);
  if (!a.latent) a.q_norm = a.k_norm = {p.numbers(a.key_size), 1e-5F, false, {}};
  const Rope rope{std::vector<double>(std::min(a.key_size / 2, a.sparse ? 32 : INT_MAX), 0.1), 1, {}};
  const Rows q = p.rows(queries, a.heads * a.query_size()), k = p.rows(kTokens, a.key_size),
             v = p.rows(kTokens, a.value_size);
  const SparseInputs sparse = a.sparse ? sparse_problem(p, rope, kTokens, types) : SparseInputs{};
  // A row of very few numbers may be near zero by chance, so such rows are judged together.
  const int width = a.heads * a.value_size, together = width < 16 ? queries : 1;
  const bool exact = types.keys == CacheType::kF16 && types.values == CacheType::kF16 && width >= 16;
  const auto attend = [&](const SingleOps& t, Rows out) {
    out = out.reshaped(width);
    t.attention(out, a, rope, {300, 4}, types, q.part(0, out.count), k, v, sparse);
  };
  p.compare(tested, reference, queries / together, together * width, exact ? kFloatError : kQuantizedError,
            attend);
  if (exact && !a.sparse && !a.latent)
    p.compare(tested, reference, 1, width, kFloatError, attend);  // as in decoding

  // Each of these fits in float16, and with equal scores no two of them do.
  const Rows large = p.rows(kTokens, a.value_size, 10000, 50000);
  a.scale = 0, a.q_norm = a.k_norm = {};
  p.compare(tested, reference, 1, width, kQuantizedError, [&](const SingleOps& t, Rows out) {
    t.attention(out, a, rope, {300, 4}, types, q.part(0, 1), k, large, sparse);
  });
  return p.bits();
}

uint64_t check_delta_rule(Backend& tested, Backend& reference, const DeltaRule& shape) {
  constexpr int kTokens = kRecurrentTokens, kHeads = 4;
  const int size = shape.head_size;
  Problem p;
  DeltaRule net;
  net.key_heads = 2, net.value_heads = kHeads, net.head_size = size, net.taps = shape.taps;
  net.grouped = shape.grouped, net.gate = shape.gate, net.epsilon = 1e-6F;
  net.filter = p.numbers(static_cast<size_t>(net.taps) * net.channels());
  net.decay = {-0.1F, -0.3F, -1, -3}, net.alpha_bias = p.numbers(kHeads);
  net.norm = {p.numbers(size), 1e-6F, false, p.numbers(size)};
  const DeltaInputs in{p.rows(kTokens, net.channels(), 2), p.rows(kTokens, kHeads * size, 2),
                       p.rows(kTokens, kHeads, 2), p.rows(kTokens, kHeads, 2)};
  p.compare_steps(tested, reference, kHeads * size,
                  [&](const SingleOps& t, Rows out) { t.delta_rule(out, net, recurrent_steps(), in); });
  return p.bits();
}

void check_convolution(Backend& tested, Backend& reference) {
  constexpr int kChannels = 300;
  Problem p;
  const Convolution convolution{3, 0, p.numbers(size_t{3} * kChannels), {}, false};
  const Rows in = p.rows(kRecurrentTokens, kChannels);
  p.compare_steps(tested, reference, kChannels,
                  [&](const SingleOps& t, Rows out) { t.convolve(out, convolution, recurrent_steps(), in); });
}

// The norm's kernel depends on the groups and on whether they are large.
void check_scan(Backend& tested, Backend& reference, const StateSpace& shape) {
  Problem p;
  StateSpace net;
  net.taps = 4, net.groups = shape.groups, net.state_size = shape.state_size, net.head_size = 38;
  net.heads = net.groups * std::min(7, ceil_div(shape.inner() / net.groups, net.head_size));
  net.filter = p.numbers(static_cast<size_t>(net.taps) * net.channels()),
  net.bias = p.numbers(net.channels());
  net.decay = p.numbers(net.heads), net.step_bias = p.numbers(net.heads), net.skip = p.numbers(net.heads);
  for (float& decay : net.decay) decay -= 1;
  net.norm = {p.numbers(net.inner()), 1e-5F, false, {}};
  const ScanInputs in{p.rows(kRecurrentTokens, net.channels(), 2), p.rows(kRecurrentTokens, net.inner(), 2),
                      p.rows(kRecurrentTokens, net.heads, 2)};
  p.compare_steps(tested, reference, net.inner(),
                  [&](const SingleOps& t, Rows out) { t.scan(out, net, recurrent_steps(), in); });
}

double time_matmul(Backend& backend, int size, int tokens) {
  Problem p;
  const Linear linear = p.linear(format_named("Q4_0"), size, size);
  SingleOps(backend).load({Stack{linear.weight}});
  auto* host = dynamic_cast<Host*>(&backend);
  const Memory packed =
      host != nullptr ? host->pack(std::array{const_cast<Matrix*>(linear.weight)}, [](size_t) {}) : Memory();
  const Linear unbiased{linear.weight, {}};
  const Rows in = backend.rows(Scratch::kX, tokens, size), out = backend.rows(Scratch::kY, tokens, size);
  backend.upload(in, p.rows(tokens, size).data);
  std::chrono::duration<double> least = std::chrono::hours(1);
  for (int round = 0; round < 4; ++round) {
    const auto start = std::chrono::steady_clock::now();
    backend.linear({{out, unbiased}}, in);
    backend.wait();
    least = std::min<std::chrono::duration<double>>(least, std::chrono::steady_clock::now() - start);
  }
  return least.count();
}

}  // namespace llamacore
