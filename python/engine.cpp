#include "model/engine.h"

#include "bindings.h"
#include "cpu/cpu_backend.h"
#include "cpu/dispatch.h"

namespace llamacore {
namespace {

std::unique_ptr<Engine> load(const Gguf& file, const std::string& isa, int threads, bool packed, bool lock,
                             size_t cache_bytes, const py::function& progress) {
  WithoutGil released;
  return std::make_unique<Engine>(file, std::make_unique<CpuBackend>(kernel_set_named(isa), threads),
                                  EngineOptions{packed, lock, cache_bytes},
                                  [&](size_t done) { released.poll([&] { progress(done); }); });
}

// Returns the logits of all outputs, and each span's sampled tokens.
py::tuple step(Engine& engine, std::vector<Span> spans, double seconds, const py::function& poll,
               Observations* seen) {
  py::ssize_t outputs = 0;
  for (const Span& span : spans) outputs += std::max(span.outputs, 0);
  Floats logits({outputs, py::ssize_t{engine.spec().vocab_size}});
  float* out = logits.mutable_data();
  {
    WithoutGil released;
    engine.step(
        out, spans, std::chrono::duration<double>(seconds), [&] { released.poll([&] { poll(); }); }, seen);
  }
  py::list sampled;
  for (const Span& span : spans) sampled.append(span.sampled);
  return py::make_tuple(logits, sampled);
}

}  // namespace

void bind_engine(py::module_& module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : usable_kernel_sets()) names.emplace_back(set->name);
    return names;
  });

  py::class_<Sequence>(module, "Sequence")
      .def("__len__", &Sequence::length)
      .def("truncate", &Sequence::truncate, py::arg("length"));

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
      .def(py::init([](Sequence& sequence, std::vector<int32_t> tokens, int outputs, Sampler* sampler,
                       int max_samples) {
             return Span{&sequence, std::move(tokens), outputs, sampler, max_samples, {}};
           }),
           py::arg("sequence"), py::arg("tokens"), py::arg("outputs"), py::arg("sampler") = nullptr,
           py::arg("max_samples") = 1, py::keep_alive<1, 2>(), py::keep_alive<1, 5>());

  py::class_<Engine>(module, "Engine")
      .def(py::init(&load), py::arg("file"), py::kw_only(), py::arg("isa"), py::arg("threads"),
           py::arg("packed"), py::arg("lock"), py::arg("cache_bytes"), py::arg("progress"))
      .def_property_readonly("vocab_size", [](const Engine& e) { return e.spec().vocab_size; })
      .def_property_readonly("context_length", [](const Engine& e) { return e.spec().context_length; })
      .def_property_readonly("cache_bytes_used",
                             [](const Engine& e) { return e.cache().pages * e.cache().page_bytes; })
      .def_property_readonly("cache_bytes_per_token",
                             [](const Engine& e) { return e.cache().page_bytes / kPageTokens; })
      .def(
          "new_sequence", [](const Engine& e, int size, int keep) { return e.new_sequence({size, keep}); },
          py::arg("size"), py::arg("keep"))
      .def("step", &step, py::arg("spans"), py::arg("seconds"), py::arg("poll"), py::arg("seen"));
}

}  // namespace llamacore
