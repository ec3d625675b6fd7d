#include "model/engine.h"

#include "bindings.h"
#include "cpu/cpu_backend.h"
#include "cpu/dispatch.h"

namespace llamacore {
namespace {

// `plan` gets the bytes of the weights on the host, and returns whether to pack them and the host's cache
// budget.
std::unique_ptr<Engine> load(const Gguf& file, const std::string& isa, int threads, bool lock,
                             size_t cache_bytes, const py::function& plan, const py::function& progress,
                             const Gpu* gpu, std::optional<int> gpu_layers, const TypeNames& types,
                             int context_size) {
  WithoutGil released;
  const auto ask = [&](size_t bytes) {
    HostPlan out;
    released.call(
        [&] { std::tie(out.packed, out.cache_bytes) = plan(bytes).cast<std::pair<bool, size_t>>(); });
    return out;
  };
  const EngineOptions options{
      {gpu_layers, cache_types(types), context_size}, lock, cache_bytes, ask, [&](size_t done) {
        released.poll([&] { progress(done); });
      }};
  return std::make_unique<Engine>(file, std::make_unique<CpuBackend>(kernel_set_named(isa), threads),
                                  gpu != nullptr ? gpu->backend() : nullptr, options);
}

py::list texts(const std::vector<std::string>& all) {
  py::list out;
  for (const std::string& each : all) out.append(decode(each, "replace"));
  return out;
}

Output output_named(const std::string& name) {
  if (name == "logits") return Output::kLogits;
  return name == "hidden" ? Output::kHidden : Output::kScores;
}

// Returns a row for each output.
Floats step(Engine& engine, std::vector<Span> spans, double seconds, const py::function& poll,
            Observations* seen, const std::string& output) {
  const Output kind = output_named(output);
  py::ssize_t outputs = 0;
  for (const Span& span : spans) outputs += std::max(span.outputs, 0);
  Floats results({outputs, py::ssize_t{output_width(engine.spec(), kind)}});
  float* out = results.mutable_data();
  {
    WithoutGil released;
    engine.step(
        out, kind, spans, std::chrono::duration<double>(seconds), [&] { released.poll([&] { poll(); }); },
        seen);
  }
  return results;
}

size_t token_bytes(const Track& track) { return track.page_bytes() / kPageTokens; }

Bytes read_positions(const Engine& engine, const Sequence& sequence, size_t track, int first,
                     uint16_t count) {
  Bytes out({size_t{count}, token_bytes(sequence.tracks().at(track))});
  engine.read_positions(out.mutable_data(), sequence, track, first, count);
  return out;
}

void write_positions(const Engine& engine, const Sequence& sequence, size_t track, int first, int count,
                     const Bytes& data) {
  if (static_cast<size_t>(data.size()) != count * token_bytes(sequence.tracks().at(track)))
    throw std::invalid_argument("the keys and values are cut short");
  engine.write_positions(sequence, track, first, count, data.data());
}

// A view, which is empty if there is no state. It is good until the sequence changes.
Bytes state_of(const py::object& owner) {
  const Snapshots& states = owner.cast<const Sequence&>().states();
  return Bytes(states.current() != nullptr ? static_cast<py::ssize_t>(states.bytes()) : 0, states.current(),
               owner);
}

// For each track: a position's bytes, the size of the window, and the two ends of the gap.
py::list tracks_of(const Sequence& sequence) {
  py::list out;
  for (const Track& track : sequence.tracks())
    out.append(py::make_tuple(token_bytes(track), track.window().size, track.gap().first, track.gap().end));
  return out;
}

void bind_sequence(py::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;

  py::class_<Adapter, std::shared_ptr<Adapter>>(module, "Adapter").doc() =
      "A LoRA adapter, loaded for one engine.";

  py::class_<Sequence>(module, "Sequence")
      .def("__len__", &Sequence::length)
      .def_property_readonly("tracks", &tracks_of)
      .def_property_readonly("state", &state_of)
      .def("bytes_for", &Sequence::bytes_for, py::arg("tokens"))
      .def("fork", &Sequence::fork)
      .def("reserve", &Sequence::reserve, py::arg("count"))
      .def("reach", &Sequence::reach, py::arg("length"))
      .def("truncate", &Sequence::truncate, py::arg("length"))
      .def("adopt", &Sequence::adopt, py::arg("other"), py::arg("length"))
      .def("restore", &Sequence::restore, py::arg("length"), py::arg("gap_ends"));
}

// What the package needs to know of a model.
py::dict traits(const Engine& engine) {
  const Spec& spec = engine.spec();
  const auto any_layer = [&](const auto& test) { return std::ranges::any_of(spec.layers, test); };
  py::dict out;
  out["width"] = spec.width;
  out["labels"] = output_width(spec, Output::kScores);
  out["causal"] = spec.causal();
  out["generates"] = spec.causal() && spec.head;
  out["learned_positions"] = spec.positions != nullptr;
  out["forgets"] = any_layer([](const Layer& l) { return l.recurrence || l.attention.slides; });
  out["experts"] = any_layer([](const Layer& l) { return !l.experts.each.empty(); });
  out["on_gpu"] = engine.placement().uses_gpu();
  out["short_context"] = spec.short_context;
  return out;
}

void bind_draws(py::module_& module) {
  py::class_<SampleStream>(module, "Draws")
      .def(py::init<Sampler, std::optional<int>>(), py::arg("sampler"), py::arg("alternatives"))
      .def_property_readonly("seconds", &SampleStream::seconds)
      .def_property_readonly("ended", &SampleStream::ended)
      .def("allow", &SampleStream::allow, py::arg("masks"))
      .def("check", &SampleStream::check)
      .def(
          "since",
          [](const SampleStream& draws, size_t first) {
            py::list out;
            for (size_t i = first; i < draws.all().size(); ++i) {
              const SampledToken& draw = draws.all()[i];
              out.append(py::make_tuple(draw.token, draw.logprob, draw.best));
            }
            return out;
          },
          py::arg("first"));
}

}  // namespace

void bind_engine(py::module_& module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : usable_kernel_sets()) names.emplace_back(set->name);
    return names;
  });

  module.def("performance_cores", &performance_cores);
  module.def("free_memory", &free_memory);

  bind_sequence(module);
  bind_draws(module);

  py::class_<Observations>(module, "Observations")
      .def(py::init([](bool inputs) { return Observations{inputs, {}, {}}; }), py::kw_only(),
           py::arg("inputs") = true)
      .def_readonly("seconds", &Observations::seconds)
      .def_property_readonly("sums", [](const Observations& seen) {
        py::dict out;
        for (const auto& [tensor, inputs] : seen.inputs) {
          const auto array = [](const std::vector<double>& v) {
            return py::array_t<double>(std::ssize(v), v.data());
          };
          out[py::str(tensor)] = py::make_tuple(array(inputs.squares), inputs.count, array(inputs.sums));
        }
        return out;
      });

  py::class_<Span>(module, "Span")
      .def(py::init([](Sequence& sequence, std::vector<int32_t> tokens, int outputs, SampleStream* draws,
                       int max_draws, int second) {
             return Span{&sequence, std::move(tokens), outputs, draws, max_draws, second};
           }),
           py::arg("sequence"), py::arg("tokens"), py::arg("outputs"), py::arg("draws") = nullptr,
           py::arg("max_draws") = 1, py::arg("second") = 0, py::keep_alive<1, 2>(), py::keep_alive<1, 5>());

  py::class_<Engine>(module, "Engine")
      .def(py::init(&load), py::arg("file"), py::kw_only(), py::arg("isa"), py::arg("threads"),
           py::arg("lock"), py::arg("cache_bytes"), py::arg("plan"), py::arg("progress"),
           py::arg("gpu") = nullptr, py::arg("gpu_layers") = py::none(),
           py::arg("types") = TypeNames("f16", "f16"), py::arg("context_size") = INT_MAX)
      .def_property_readonly("reasons", [](const Engine& e) { return texts(e.placement().reasons); })
      .def_property_readonly("faults", [](const Engine& e) { return texts(e.placement().faults); })
      .def_property_readonly("vocab_size", [](const Engine& e) { return e.spec().vocab_size; })
      .def_property_readonly("context_length", [](const Engine& e) { return e.spec().context_length; })
      .def_property_readonly("traits", &traits)
      .def_property_readonly("cache_bytes", [](const Engine& e) { return e.budget().limit; })
      .def_property_readonly("cache_bytes_used", [](const Engine& e) { return e.budget().used.load(); })
      .def(
          "new_sequence",
          [](const Engine& e, int size, int keep, const TypeNames& types, std::shared_ptr<Adapter> adapter,
             float scale) {
            return e.new_sequence({size, keep}, cache_types(types), {std::move(adapter), scale});
          },
          py::arg("size"), py::arg("keep"), py::arg("types"), py::arg("adapter") = nullptr,
          py::arg("scale") = 1)
      .def("load_adapter", &Engine::load_adapter, py::arg("file"))
      .def("read_positions", &read_positions, py::arg("sequence"), py::arg("track"), py::arg("first"),
           py::arg("count"))
      .def("write_positions", &write_positions, py::arg("sequence"), py::arg("track"), py::arg("first"),
           py::arg("count"), py::arg("data"))
      .def("step", &step, py::arg("spans"), py::arg("seconds"), py::arg("poll"), py::arg("seen"),
           py::arg("output") = "logits");
}

}  // namespace llamacore
