#include "gpu/probes.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>

#include "base/bits.h"
#include "base/error.h"
#include "model/single_ops.h"

namespace llamacore {
namespace {

// Inputs that are rounded to 8 bits on both sides stay well within the second. A wrong index does not.
constexpr double kFloatError = 0.004, kQuantizedError = 0.04;
// A kernel that sums in float16 is close enough on small numbers. With inputs of this size it overflows.
constexpr float kLarge = 1 << 24;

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

  // Calls run(ops, out) for both back ends, from the same `out`.
  template <class Run>
  void compare(Backend& tested, Backend& reference, int count, int width, double bound, const Run& run) {
    std::vector<float> ours = numbers(static_cast<size_t>(count) * width), theirs = ours;
    run(SingleOps(tested), Rows{ours.data(), count, width});
    run(SingleOps(reference), Rows{theirs.data(), count, width});
    for (size_t first = 0; first < ours.size(); first += width) {
      double error = 0, size = 0;
      for (size_t i = first; i < first + width; ++i)
        error += std::pow(ours[i] - theirs[i], 2), size += std::pow(theirs[i], 2);
      if (!(error <= bound * bound * size))
        fail<DeviceError>("its results differ from the CPU's by ", std::sqrt(error / size), " of their size");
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
};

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

void check_experts(Backend& tested, Backend& reference) {
  constexpr int kExperts = 35, kWidth = 24;
  Problem p;
  Experts experts;
  experts.used = 7, experts.scales = p.numbers(kExperts);
  experts.each.resize(kExperts);
  for (const auto part : {&FeedForward::gate, &FeedForward::up, &FeedForward::down}) {
    Stack stack;
    for (FeedForward& expert : experts.each)
      stack.push_back((expert.*part = p.linear(format_named("F32"), kWidth, kWidth)).weight);
    SingleOps(tested).load({stack});
  }
  for (const int tokens : {1, 40}) {
    const Rows scores = p.rows(tokens, kExperts), in = p.rows(tokens, kWidth);
    p.compare(tested, reference, tokens, kWidth, kFloatError,
              [&](const SingleOps& t, Rows out) { t.experts(out, experts, scores, in); });
  }
}

// The window has shifted, and is long enough to be split.
void check_attention(Backend& tested, Backend& reference, const Attention& shape, CacheTypes types,
                     int queries) {
  constexpr int kTokens = 330;
  Problem p;
  Attention a;
  a.kv_heads = 1, a.key_size = shape.key_size, a.value_size = shape.value_size;
  a.heads = shape.heads / shape.kv_heads;
  a.scale = 4 / std::sqrt(static_cast<float>(a.key_size)), a.cap = 30, a.sinks = p.numbers(a.heads);
  a.q_norm = a.k_norm = {p.numbers(a.key_size), 1e-5F, false, {}};
  const Rope rope{std::vector<double>(a.key_size / 2, 0.1), 1, {}};
  const Rows q = p.rows(queries, a.heads * a.key_size), k = p.rows(kTokens, a.key_size),
             v = p.rows(kTokens, a.value_size);
  // A row of very few numbers may be near zero by chance, so such rows are judged together.
  const int width = a.heads * a.value_size, together = width < 16 ? queries : 1;
  const bool exact = types.keys == CacheType::kF16 && types.values == CacheType::kF16 && width >= 16;
  p.compare(tested, reference, queries / together, together * width, exact ? kFloatError : kQuantizedError,
            [&](const SingleOps& t, Rows out) {
              t.attention(out.reshaped(width), a, rope, {300, 4}, types, q, k, v);
            });

  // Each of these fits in float16, and with equal scores no two of them do.
  const Rows large = p.rows(kTokens, a.value_size, 10000, 50000);
  a.scale = 0, a.q_norm = a.k_norm = {};
  p.compare(tested, reference, 1, width, kQuantizedError, [&](const SingleOps& t, Rows out) {
    t.attention(out, a, rope, {300, 4}, types, q.part(0, 1), k, large);
  });
}

// Each kernel starts a text, and goes on from the state that the other has left.
void check_delta_rule(Backend& tested, Backend& reference, int head_size, int taps) {
  constexpr int kTokens = 26, kHeads = 4;
  const std::vector<std::vector<int>> steps{{1, 0}, {18, 2}, {1, 1}, {2, 1}};
  Problem p;
  DeltaRule net;
  net.key_heads = 2, net.value_heads = kHeads, net.head_size = head_size, net.taps = taps,
  net.epsilon = 1e-6F;
  net.filter = p.numbers(static_cast<size_t>(taps) * net.channels());
  net.decay = {-0.1F, -0.3F, -1, -3}, net.alpha_bias = p.numbers(kHeads);
  net.norm = {p.numbers(head_size), 1e-6F, false, p.numbers(head_size)};
  const DeltaInputs in{p.rows(kTokens, net.channels(), 2), p.rows(kTokens, kHeads * head_size, 2),
                       p.rows(kTokens, kHeads, 2), p.rows(kTokens, kHeads, 2)};
  p.compare(tested, reference, kTokens, kHeads * head_size, kFloatError,
            [&](const SingleOps& t, Rows out) { t.delta_rule(out, net, steps, in); });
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
