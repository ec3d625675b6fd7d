// The engine's operations for a test in another process, so that they can run under an emulator.
//
// With no argument it lists the usable instruction sets. With one, it answers requests on that set. A request
// is a line of words, some of which are the sizes of arrays that follow it. An answer is its size and
// float32.
#include <iostream>
#include <sstream>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "cpu/cpu_backend.h"
#include "cpu/dispatch.h"
#include "engine/engine.h"
#include "model/single_ops.h"

namespace llamacore {
namespace {

class Request {
 public:
  explicit Request(const std::string& line) : words_(line) {}

  template <class T = int>
  T next() {
    T value{};
    words_ >> value;
    return value;
  }

  template <class T>
  std::vector<T> array(size_t count) {
    std::vector<T> out(count);
    std::cin.read(reinterpret_cast<char*>(out.data()), static_cast<std::streamsize>(count * sizeof(T)));
    return out;
  }

  Rows rows() {
    const int count = next(), width = next();
    return {floats_.emplace_back(array<float>(static_cast<size_t>(count) * width)).data(), count, width};
  }

  Linear linear(const Format& format) {
    const int count = next(), bytes = next();
    const uint8_t* source = bytes_.emplace_back(array<uint8_t>(static_cast<size_t>(count) * bytes)).data();
    return {&matrices_.emplace_back(Matrix{
                {}, &format, count, bytes / format.block_bytes * format.block_values, source, nullptr}),
            {}};
  }

  Rows result(int count, int width) {
    answer.resize(static_cast<size_t>(count) * width);
    return {answer.data(), count, width};
  }

  std::vector<float> answer;

 private:
  std::istringstream words_;
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<uint8_t>> bytes_;
  std::deque<Matrix> matrices_;
};

void attention(Request& r, const SingleOps& ops) {
  const Rows q = r.rows(), k = r.rows(), v = r.rows();
  const Rope rope{r.array<double>(r.next()), 1, {}};
  Attention a;
  a.heads = r.next(), a.kv_heads = r.next(), a.scale = r.next<float>();
  a.key_size = k.width / a.kv_heads, a.value_size = v.width / a.kv_heads;
  a.latent = q.width != a.heads * a.key_size;
  const Window window{r.next(), r.next()};
  const CacheTypes types{static_cast<CacheType>(r.next()), static_cast<CacheType>(r.next())};
  ops.attention(r.result(q.count, a.heads * a.value_size), a, rope, window, types, q, k, v);
}

void logits(Request& r, const KernelSet& kernels) {
  const std::vector<char> path = r.array<char>(r.next());
  const std::vector<int32_t> tokens = r.array<int32_t>(r.next());
  const int threads = r.next(), batch = r.next(), count = static_cast<int>(tokens.size());
  const bool packed = r.next<std::string>() == "packed";
  Engine engine(
      Gguf({path.begin(), path.end()}), std::make_unique<CpuBackend>(kernels, threads), nullptr,
      {{}, false, [&](size_t all, size_t) { return PackingPlan{packed ? all : 0}; }, [](size_t) {}});
  Sequence sequence = engine.new_sequence({count + 1, 0}, {CacheType::kF16, CacheType::kF16}, {});
  const Rows out = r.result(count, engine.spec().vocab_size);
  for (int first = 0; first < count; first += batch) {
    const int size = std::min(batch, count - first);
    Span span{&sequence, {&tokens[first], &tokens[first] + size}, size};
    engine.step({out[first]}, {&span, 1}, {}, [] {}, nullptr);
  }
}

void serve(const KernelSet& kernels) {
  CpuBackend cpu(kernels, 1);
  const SingleOps ops(cpu);
  for (std::string line; std::getline(std::cin, line);) {
    Request r(line);
    const auto operation = r.next<std::string>();
    if (operation == "matmul" || operation == "glu") {
      const Format& format = format_named(r.next<std::string>());
      const Rows x = r.rows();
      const FeedForward ffn{r.linear(format), operation == "glu" ? r.linear(format) : Linear(), {}};
      const Rows out = r.result(x.count, ffn.gate.weight->rows);
      ffn.up ? ops.glu(out, ffn, {Activation::kSilu, 0}, x) : ops.linear(out, ffn.gate, x, false);
    } else if (operation == "rms_norm") {
      const Rows x = r.rows();
      const Norm norm{r.array<float>(r.next()), r.next<float>(), false, {}};
      ops.norm(r.result(x.count, x.width), norm, x);
    } else {
      operation == "attention" ? attention(r, ops) : logits(r, kernels);
    }
    const size_t bytes = sizeof(float) * r.answer.size();
    (std::cout << bytes << '\n')
        .write(reinterpret_cast<char*>(r.answer.data()), static_cast<std::streamsize>(bytes))
        .flush();
  }
}

}  // namespace
}  // namespace llamacore

int main(int count, char** arguments) {
#ifdef _WIN32
  _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
  if (count > 1) return llamacore::serve(llamacore::kernel_set_named(arguments[1])), 0;
  for (const llamacore::KernelSet* set : llamacore::usable_kernel_sets()) std::cout << set->name << '\n';
}
