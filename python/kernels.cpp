// Single operations on numpy arrays: llamacore.kernels, and what the property tests hold against numpy.
#include <deque>
#include <numeric>

#include "base/error.h"
#include "base/float_mode.h"
#include "bindings.h"
#include "cpu/cpu_backend.h"
#include "cpu/dispatch.h"
#include "model/single_ops.h"

namespace llamacore {
namespace {

Matrix matrix_of(const Bytes& raw, const std::string& name) {
  const Format& format = format_named(name);
  if (extent(raw, 1) % format.block_bytes != 0) {
    fail<std::invalid_argument>("a row of ", extent(raw, 1), " bytes is not whole ", name, " blocks of ",
                                format.block_bytes);
  }
  return {{},         &format, extent(raw, 0), extent(raw, 1) / format.block_bytes * format.block_values,
          raw.data(), nullptr};
}

// Runs body(out) on a new array, as the engine would run it.
template <class Body>
Floats compute(int count, int width, const Body& body) {
  Floats out({count, width});
  const Rows rows{out.mutable_data(), count, width};
  {
    const WithoutGil released;
    const FloatMode mode;
    body(rows);
  }
  return out;
}

Floats decode_rows(CpuBackend& cpu, const Bytes& raw, const std::string& format) {
  const Matrix matrix = matrix_of(raw, format);
  return compute(matrix.rows, matrix.cols, [&](Rows out) { cpu.dequantize(out, matrix); });
}

Bytes encode_rows(CpuBackend& cpu, const Floats& x, const std::string& name,
                  const std::optional<Floats>& importance, const std::optional<Floats>& means) {
  const Format& format = format_named(name);
  const Rows in = rows_of(x);
  if (in.width % format.block_values != 0) {
    fail<std::invalid_argument>("a row of ", in.width, " values is not whole ", name, " blocks of ",
                                format.block_values);
  }
  const auto by_column = [&](const std::optional<Floats>& array) {
    require(!array || (array->ndim() == 1 && array->size() == in.width),
            "importance and means must have one value for each column");
    return array ? std::span(array->data(), in.width) : std::span<const float>();
  };
  require(importance || !means, "means need importance as well");
  const std::span<const float> squares = by_column(importance), centres = by_column(means);
  Bytes out({static_cast<size_t>(in.count), format.bytes(in.width)});
  uint8_t* bytes = out.mutable_data();
  {
    const WithoutGil released;
    const FloatMode mode;
    cpu.quantize(bytes, format, in, squares, centres);
  }
  return out;
}

// Runs body(ops, out) once the back end is ready for the matrices, and for `more`, which `obstacle` takes.
template <class Body, class... More>
Floats on(CpuBackend& cpu, int count, int width, const std::vector<Stack>& /*stacks*/, const Body& body,
          const More&... /*more*/) {
  return compute(count, width, [&](Rows out) { body(SingleOps(cpu), out); });
}

template <class Body, class... More>
Floats on(const Gpu& gpu, int count, int width, const std::vector<Stack>& stacks, const Body& body,
          const More&... more) {
  return compute(count, width, [&](Rows out) {
    const std::unique_ptr<Accelerator> backend = gpu.backend();
    const auto demand = [&](const std::optional<Obstacle>& obstacle) {
      if (obstacle) throw DeviceError(obstacle->reason);
      if (!backend->faults().empty()) throw DeviceError(backend->faults()[0]);
    };
    if constexpr (sizeof...(more) != 0) demand(backend->obstacle(more...));
    for (const Stack& stack : stacks) {
      if (stack[0]->bytes() == 0) return static_cast<void>(std::fill_n(out.data, out.size(), 0.0F));
      demand(backend->obstacle(stack));
      SingleOps(*backend).load({stack});
    }
    body(SingleOps(*backend), out);
  });
}

template <class Unit>
Floats matmul(Unit& unit, const Floats& x, const Bytes& raw, const std::string& format) {
  const Matrix matrix = matrix_of(raw, format);
  const Rows in = rows_of(x);
  if (in.width != matrix.cols)
    fail<std::invalid_argument>("x has ", in.width, " columns, and the weights have ", matrix.cols);
  return on(unit, in.count, matrix.rows, {Stack{&matrix}},
            [&](const SingleOps& t, Rows out) { t.linear(out, {&matrix, {}}, in, false); });
}

template <class Unit>
Floats glu(Unit& unit, const Floats& x, const Bytes& gate, const Bytes& up, const std::string& format) {
  const Matrix g = matrix_of(gate, format), u = matrix_of(up, format);
  const Rows in = rows_of(x);
  require(g.rows == u.rows && g.cols == in.width && u.cols == in.width, "the shapes do not agree");
  return on(unit, in.count, u.rows, {Stack{&g}, Stack{&u}}, [&](const SingleOps& t, Rows out) {
    t.glu(out, {{&g, {}}, {&u, {}}, {}}, {Activation::kSilu, 0}, in);
  });
}

// The weight of each expert for each token. An expert's only output is 1, in a column of its own.
template <class Unit>
Floats route(Unit& unit, const Floats& x, int used, bool sigmoid, bool normalized, std::vector<float> bias,
             const std::array<int, 3>& groups) {
  const Rows scores = rows_of(x);
  const int count = scores.width;
  const auto [all, best, summed] = groups;
  require(all > 0 && count % all == 0 && best > 0 && best <= all && (summed == 1 || summed == 2) &&
              summed <= count / all && used > 0 && used <= best * (count / all) && count <= 1024 &&
              (bias.empty() || std::ssize(bias) == count),
          "the shapes do not agree");
  std::vector<float> one_hot(size_t{2} * count), ones(scores.count, 1);
  one_hot[count] = 1;
  std::deque<Matrix> matrices;
  const auto column = [&](int first, int rows) {
    const auto* source = reinterpret_cast<const uint8_t*>(&one_hot[first]);
    return Linear{&matrices.emplace_back(Matrix{{}, &format_named("F32"), rows, 1, source, nullptr}), {}};
  };
  Experts experts{used, {sigmoid, normalized, std::move(bias), all, best, summed}, {}, {}};
  for (int e = 0; e < count; ++e) experts.each.push_back({column(count, 1), {}, column(count - e, count)});
  return on(
      unit, scores.count, count, experts.stacks(),
      [&](const SingleOps& t, Rows out) {
        std::fill_n(out.data, out.size(), 0.0F);
        t.experts(out, experts, scores, {ones.data(), scores.count, 1}, {Activation::kReluSquared, 0});
      },
      experts);
}

// `raw` has the rows of each head's matrix in turn.
template <class Unit>
Floats matmul_heads(Unit& unit, const Floats& x, const Bytes& raw, const std::string& format, int heads) {
  const Matrix all = matrix_of(raw, format);
  const Rows in = rows_of(x);
  require(heads > 0 && in.count > 0 && all.bytes() > 0 && all.rows % heads == 0 && in.width % heads == 0 &&
              in.width / heads >= all.cols,
          "the shapes do not agree");
  std::vector<Matrix> matrices(heads, all);
  std::vector<Linear> linears;
  Stack stack;
  for (Matrix& matrix : matrices) {
    matrix.rows /= heads, matrix.source += stack.size() * matrix.bytes();
    linears.push_back({stack.emplace_back(&matrix), {}});
  }
  Attention user;  // a GPU tests this operation along with latent attention
  user.heads = user.kv_heads = 1, user.key_size = user.value_size = kCacheBlock, user.latent = true;
  return on(
      unit, in.count, in.width + all.rows - heads * all.cols, {stack},
      [&](const SingleOps& t, Rows out) { t.linear_heads(out, linears, in); }, user,
      CacheTypes{CacheType::kF16, CacheType::kF16});
}

template <class Unit>
Floats rms_norm(Unit& unit, const Floats& x, std::vector<float> weight, float epsilon) {
  const Rows in = rows_of(x);
  require(std::ssize(weight) == in.width, "the shapes do not agree");
  const Norm norm{std::move(weight), epsilon, false, {}};
  return on(unit, in.count, in.width, {}, [&](const SingleOps& t, Rows out) { t.norm(out, norm, in); });
}

// Queries that are as long as a key and a value together ask for latent attention.
template <class Unit>
Floats attention(Unit& unit, const Floats& q, const Floats& k, const Floats& v, int heads, int kv_heads,
                 float scale, std::vector<double> frequencies, int size, int keep, const TypeNames& names) {
  const Rows queries = rows_of(q), keys = rows_of(k), values = rows_of(v);
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "the heads do not form groups");
  Attention a;
  a.heads = heads, a.kv_heads = kv_heads, a.scale = scale;
  a.key_size = keys.width / kv_heads, a.value_size = values.width / kv_heads;
  a.latent = queries.width != heads * a.key_size;
  require(keys.count == queries.count && values.count == keys.count && a.key_size > 0 &&
              queries.width == heads * a.query_size() && 2 * std::ssize(frequencies) <= a.key_size,
          "the shapes do not agree");
  require(std::max(a.key_size, a.value_size) <= kMaxHeadSize, "a head is too large");
  const Rope rope{std::move(frequencies), 1, {}};
  const CacheTypes types = cache_types(names);
  return on(
      unit, queries.count, heads * a.value_size, {},
      [&](const SingleOps& t, Rows out) {
        t.attention(out, a, rope, {size, keep}, types, queries, keys, values);
      },
      a, types);
}

using Steps = std::vector<std::vector<int>>;  // as in SingleOps

// Checks what all recurrent layers have in common. The first input is the convolution's.
Convolution convolution_of(const Floats& filter, std::vector<float> bias, std::span<const Floats> inputs,
                           const Steps& steps) {
  int64_t tokens = 0;
  for (const std::vector<int>& counts : steps) {
    require(counts.size() == steps[0].size(), "each step must have a count for each sequence");
    tokens = std::reduce(counts.begin(), counts.end(), tokens);
  }
  const int taps = extent(filter, 0), channels = extent(filter, 1);
  require(tokens > 0 &&
              std::ranges::all_of(inputs, [&](const Floats& x) { return extent(x, 0) == tokens; }) &&
              taps > 0 && taps <= Convolution::kMostTaps && channels == extent(inputs[0], 1) &&
              (bias.empty() || std::ssize(bias) == channels),
          "the shapes do not agree");
  return {taps, 0, {filter.data(), filter.data() + filter.size()}, std::move(bias)};
}

template <class Unit>
Floats convolve(Unit& unit, const std::array<Floats, 1>& inputs, const Floats& filter,
                std::vector<float> bias, bool silu, const Steps& steps) {
  Convolution convolution = convolution_of(filter, std::move(bias), inputs, steps);
  convolution.silu = silu;
  require(convolution.tail_floats() > 0, "the convolution must have a channel, and two taps");
  const Rows in = rows_of(inputs[0]);
  return on(
      unit, in.count, in.width, {},
      [&](const SingleOps& t, Rows out) { t.convolve(out, convolution, steps, in); }, convolution);
}

// `inputs` is as in ScanInputs, and `by_head` has the decays, the steps' biases and the skips.
template <class Unit>
Floats scan(Unit& unit, const std::array<Floats, 3>& inputs, const Floats& filter, std::vector<float> bias,
            const std::array<std::vector<float>, 3>& by_head, std::vector<float> norm, int groups,
            float epsilon, const Steps& steps) {
  const ScanInputs in{rows_of(inputs[0]), rows_of(inputs[1]), rows_of(inputs[2])};
  const int heads = in.step.width, inner = in.gate.width;
  require(heads > 0 && groups > 0 && heads % groups == 0, "the heads do not form groups");
  const StateSpace net{convolution_of(filter, std::move(bias), inputs, steps),
                       heads,
                       inner / heads,
                       groups,
                       (in.mixed.width - inner) / (2 * groups),
                       by_head[0],
                       by_head[1],
                       by_head[2],
                       {std::move(norm), epsilon, false, {}}};
  require(net.state_size > 0 && net.state_size % 2 == 0 && net.state_size <= kMaxHeadSize && inner > 0 &&
              net.inner() == inner && std::ssize(net.norm.weight) == inner &&
              net.channels() == in.mixed.width &&
              std::ranges::all_of(by_head, [&](const auto& each) { return std::ssize(each) == heads; }),
          "the shapes do not agree");
  return on(
      unit, in.gate.count, inner, {}, [&](const SingleOps& t, Rows out) { t.scan(out, net, steps, in); },
      net);
}

// `inputs` is as in DeltaInputs.
template <class Unit>
Floats delta_rule(Unit& unit, const std::array<Floats, 4>& inputs, const Floats& filter,
                  std::vector<float> decay, std::vector<float> alpha_bias, std::vector<float> norm,
                  float epsilon, const Steps& steps) {
  const DeltaInputs in{rows_of(inputs[0]), rows_of(inputs[1]), rows_of(inputs[2]), rows_of(inputs[3])};
  const int size = static_cast<int>(norm.size()), heads = in.beta.width;
  require(size > 0 && size % 2 == 0 && size <= kMaxHeadSize, "a head's size must be even, and not too large");
  const DeltaRule net{convolution_of(filter, {}, inputs, steps),
                      (in.qkv.width / size - heads) / 2,
                      heads,
                      size,
                      false,
                      epsilon,
                      std::move(decay),
                      std::move(alpha_bias),
                      {std::move(norm), epsilon, false, {}}};
  require(net.key_heads > 0 && heads > 0 && heads % net.key_heads == 0 && in.qkv.width == net.channels() &&
              in.gate.width == heads * size && in.alpha.width == heads && std::ssize(net.decay) == heads &&
              std::ssize(net.alpha_bias) == heads,
          "the shapes do not agree");
  return on(
      unit, in.gate.count, in.gate.width, {},
      [&](const SingleOps& t, Rows out) { t.delta_rule(out, net, steps, in); }, net);
}

template <class Unit>
void bind_operations(py::class_<Unit>& unit) {
  unit.def("matmul", &matmul<Unit>, py::arg("x"), py::arg("raw"), py::arg("format"))
      .def("glu", &glu<Unit>, py::arg("x"), py::arg("gate"), py::arg("up"), py::arg("format"))
      .def("rms_norm", &rms_norm<Unit>, py::arg("x"), py::arg("weight"), py::arg("epsilon"))
      .def("matmul_heads", &matmul_heads<Unit>, py::arg("x"), py::arg("raw"), py::arg("format"),
           py::arg("heads"))
      .def("route", &route<Unit>, py::arg("scores"), py::kw_only(), py::arg("used"), py::arg("sigmoid"),
           py::arg("normalized"), py::arg("bias"), py::arg("groups"))
      .def("convolve", &convolve<Unit>, py::arg("inputs"), py::kw_only(), py::arg("filter"), py::arg("bias"),
           py::arg("silu"), py::arg("steps"))
      .def("scan", &scan<Unit>, py::arg("inputs"), py::kw_only(), py::arg("filter"), py::arg("bias"),
           py::arg("by_head"), py::arg("norm"), py::arg("groups"), py::arg("epsilon"), py::arg("steps"))
      .def("delta_rule", &delta_rule<Unit>, py::arg("inputs"), py::kw_only(), py::arg("filter"),
           py::arg("decay"), py::arg("alpha_bias"), py::arg("norm"), py::arg("epsilon"), py::arg("steps"))
      .def("attention", &attention<Unit>, py::arg("q"), py::arg("k"), py::arg("v"), py::kw_only(),
           py::arg("heads"), py::arg("kv_heads"), py::arg("scale"), py::arg("frequencies"), py::arg("size"),
           py::arg("keep"), py::arg("types"));
}

}  // namespace

void bind_kernels(py::module_& module, py::class_<Gpu>& gpu) {
  py::class_<CpuBackend> cpu(module, "Cpu");
  cpu.def(py::init([](const std::string& isa, int threads, bool rounded) {
            return std::make_unique<CpuBackend>(kernel_set_named(isa), threads, rounded);
          }),
          py::arg("isa"), py::arg("threads"), py::arg("rounded") = false)
      .def("dequantize", &decode_rows, py::arg("raw"), py::arg("format"))
      .def("quantize", &encode_rows, py::arg("x"), py::arg("format"), py::arg("importance") = py::none(),
           py::arg("means") = py::none());
  bind_operations(cpu);
  bind_operations(gpu);
}

}  // namespace llamacore
