#include "engine/engine.h"

#include "bindings.h"
#include "cpu/cpu_backend.h"
#include "cpu/dispatch.h"

namespace llamacore {
namespace {

std::unique_ptr<Engine> load(const Gguf& file, const std::string& isa, int threads, bool lock,
                             size_t cache_bytes, const py::function& packs, const py::function& progress,
                             const Gpu* gpu, std::optional<int> gpu_layers, const TypeNames& types,
                             std::optional<int> context_size, int cpu_moe, size_t host_bytes,
                             const Gguf* draft_file, bool needs_draft_head) {
  WithoutGil released;
  const auto ask = [&](size_t all, size_t always_read) {
    PackingPlan out;
    released.call([&] {
      std::tie(out.bytes, out.on_demand) = packs(all, always_read).cast<std::pair<size_t, bool>>();
    });
    return out;
  };
  const EngineOptions options{
      {gpu_layers, cache_types(types), context_size, cache_bytes, cpu_moe, host_bytes},
      lock,
      ask,
      [&](size_t done) { released.poll([&] { progress(done); }); },
      draft_file,
      needs_draft_head};
  return std::make_unique<Engine>(file, std::make_unique<CpuBackend>(kernel_set_named(isa), threads),
                                  gpu != nullptr ? gpu->backend() : nullptr, options);
}

py::list faults_of(const Engine& engine) {
  py::list out;
  for (const std::string& fault : engine.placement().faults) out.append(decode(fault, "replace"));
  return out;
}

Output output_named(const std::string& name) {
  if (name == "logits") return kLogits;
  if (name == "hidden") return kHidden;
  if (name == "scores") return kScores;
  throw std::invalid_argument("there is no output '" + name + "'");
}

// Returns each span's outputs, as views of one array for each kind.
py::list step(Engine& engine, std::vector<Span> spans, double seconds, const py::function& poll,
              Observations* seen) {
  std::array<py::ssize_t, kOutputKinds> ends{};
  std::vector<int> counts;  // the engine changes a span as its step goes on
  for (const Span& span : spans) ends[span.output] += counts.emplace_back(std::max(span.outputs, 0));
  std::vector<Floats> arrays;
  Results out{};
  for (const Output kind : {kLogits, kHidden, kScores})
    out[kind] = arrays.emplace_back(std::array<py::ssize_t, 2>{ends[kind], engine.spec().output_widths[kind]})
                    .mutable_data();
  {
    WithoutGil released;
    engine.step(
        out, spans, std::chrono::duration<double>(seconds), [&] { released.poll([&] { poll(); }); }, seen);
  }
  py::list views;
  ends = {};
  for (size_t i = 0; const Span& span : spans) {
    const py::ssize_t count = counts[i++], end = ends[span.output] += count;
    views.append(arrays[span.output][py::slice(end - count, end, 1)]);
  }
  return views;
}

// The head's draft tokens after `token`, and the logits behind each.
py::tuple draft(Engine& engine, Sequence& sequence, int32_t token, int count, int vocabulary,
                DraftPolicy* policy) {
  std::vector<float> logits;
  DraftRequest request{&sequence, token, count, {}, &logits, policy};
  {
    const WithoutGil released;
    engine.draft({&request, 1}, vocabulary);
  }
  const std::array<py::ssize_t, 2> shape{std::ssize(request.drafts), vocabulary};
  return py::make_tuple(request.drafts, Floats(shape, logits.data()));
}

// Each block's layer, and what keeps it on the CPU.
py::list placement_of(const Engine& engine) {
  py::list out;
  for (const auto& block : engine.spec().blocks)
    out.append(py::make_tuple(block->layer, engine.placement().obstacles[block->index]));
  return out;
}

Bytes read_positions(const Engine& engine, const Sequence& sequence, size_t table, int first,
                     uint16_t count) {
  Bytes out({size_t{count}, sequence.page_tables().at(table).token_bytes()});
  engine.copy_positions(sequence, table, {first, count, out.mutable_data(), 0}, false);
  return out;
}

void write_positions(const Engine& engine, const Sequence& sequence, size_t table, int first, int count,
                     const Bytes& data) {
  if (static_cast<size_t>(data.size()) != count * sequence.page_tables().at(table).token_bytes())
    throw std::invalid_argument("the keys and values are cut short");
  engine.copy_positions(sequence, table, {first, count, const_cast<uint8_t*>(data.data()), 0}, true);
}

Bytes read_state(const Engine& engine, const Sequence& sequence) {
  Bytes out(static_cast<py::ssize_t>(sequence.state_bytes()));
  engine.copy_state(sequence, {out.mutable_data(), sequence.state_bytes()}, /*to_cache=*/false);
  return out;
}

void write_state(const Engine& engine, const Sequence& sequence, const Bytes& data) {
  engine.copy_state(sequence, {const_cast<uint8_t*>(data.data()), static_cast<size_t>(data.size())},
                    /*to_cache=*/true);
}

// What the package needs to know of a model.
py::dict traits(const Engine& engine) {
  const Spec& spec = engine.spec();
  // Phi-3's long models state a window that no text of their context length fills.
  const bool slides = spec.sliding_window < spec.context_length;
  const auto forgets = [&](const auto& block) { return block->recurrent() || (slides && block->slides()); };
  const auto has_experts = [](const auto& block) { return block->routed_experts() != nullptr; };
  py::dict out;
  out["layers"] = spec.layers;
  out["width"] = spec.width;
  out["streams"] = spec.streams;
  out["stream_scale"] = spec.stream_scale;
  out["labels"] = spec.output_widths[kScores];
  out["causal"] = spec.causal;
  out["generates"] = spec.causal && spec.output_widths[kLogits] != 0;
  out["learned_positions"] = spec.max_positions != INT_MAX;
  out["forgets"] = std::ranges::any_of(spec.blocks, forgets);
  out["recurrent"] = std::ranges::any_of(spec.blocks, &Block::recurrent);
  out["draft_head"] = engine.has_draft_head();
  out["experts"] = std::ranges::any_of(spec.blocks, has_experts);
  out["on_gpu"] = engine.placement().uses_gpu();
  out["short_context"] = spec.short_context;
  return out;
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
  module.attr("STREAMED_BATCH") = kStreamedBatch;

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

  py::class_<Obstacle> obstacle(module, "Obstacle");
  obstacle.def_readonly("kind", &Obstacle::kind).def_property_readonly("reason", [](const Obstacle& o) {
    return decode(o.reason, "replace");
  });
  py::enum_<Obstacle::Kind>(obstacle, "Kind")
      .value("NOT_ASKED", Obstacle::kNotAsked)
      .value("NO_MEMORY", Obstacle::kNoMemory)
      .value("FAULTY_KERNEL", Obstacle::kFaultyKernel);

  py::class_<Span>(module, "Span")
      .def(py::init([](Sequence& sequence, std::vector<int32_t> tokens, int outputs, SampleStream* samples,
                       int max_samples, int second, const std::string& output, DraftPolicy* policy,
                       int most_drafts, double least_chance) {
             return Span{&sequence, std::move(tokens),    outputs, samples,     max_samples,
                         second,    output_named(output), policy,  most_drafts, least_chance};
           }),
           py::arg("sequence"), py::arg("tokens"), py::arg("outputs"), py::arg("samples") = nullptr,
           py::arg("max_samples") = 1, py::arg("second") = 0, py::arg("output") = "logits",
           py::arg("policy") = nullptr, py::arg("most_drafts") = 0, py::arg("least_chance") = 1,
           py::keep_alive<1, 2>(), py::keep_alive<1, 5>(), py::keep_alive<1, 9>())
      .def(
          "tap",
          [](Span& span, int layers, Floats& out) {
            span.taps.emplace_back(layers, std::span(out.mutable_data(), out.size()));
          },
          py::arg("layers"), py::arg("out").noconvert(), py::keep_alive<1, 3>())
      .def_readwrite("images", &Span::images);

  py::class_<Engine>(module, "Engine")
      .def(py::init(&load), py::arg("file"), py::kw_only(), py::arg("isa"), py::arg("threads"),
           py::arg("lock"), py::arg("cache_bytes"), py::arg("packs"), py::arg("progress"),
           py::arg("gpu") = nullptr, py::arg("gpu_layers") = py::none(),
           py::arg("types") = TypeNames("f16", "f16"), py::arg("context_size") = py::none(),
           py::arg("cpu_moe") = 0, py::arg("host_bytes") = 0, py::arg("draft_file") = nullptr,
           py::arg("needs_draft_head") = false)
      .def_property_readonly("draft_fault",
                             [](const Engine& e) { return decode(e.draft_fault(), "replace"); })
      .def_property_readonly("placement", &placement_of)
      .def_property_readonly("host_experts", [](const Engine& e) { return e.placement().host_experts; })
      .def_property_readonly("batch_dependence",
                             [](const Engine& e) { return e.placement().batch_dependence; })
      .def_property_readonly("streamed_from", [](const Engine& e) { return e.placement().streamed_from; })
      .def_property_readonly("faults", &faults_of)
      .def_property_readonly("vocab_size", [](const Engine& e) { return e.spec().vocab_size; })
      .def_property_readonly("context_length", [](const Engine& e) { return e.spec().context_length; })
      .def_property_readonly("traits", &traits)
      .def_property_readonly("cache_bytes", [](const Engine& e) { return e.budget().limit.load(); })
      .def_property_readonly("cache_bytes_used", [](const Engine& e) { return e.budget().used.load(); })
      .def_property_readonly("host_cache_bytes_used", &Engine::host_cache_bytes_used)
      .def("limit_host_cache", &Engine::limit_host_cache, py::arg("nbytes"))
      .def(
          "new_sequence",
          [](const Engine& e, int size, int keep, const TypeNames& types, std::shared_ptr<Adapter> adapter,
             float scale) {
            return e.new_sequence({size, keep}, cache_types(types), {std::move(adapter), scale});
          },
          py::arg("size"), py::arg("keep"), py::arg("types"), py::arg("adapter") = nullptr,
          py::arg("scale") = 1)
      .def("load_adapter", &Engine::load_adapter, py::arg("file"))
      .def("read_positions", &read_positions, py::arg("sequence"), py::arg("table"), py::arg("first"),
           py::arg("count"))
      .def("write_positions", &write_positions, py::arg("sequence"), py::arg("table"), py::arg("first"),
           py::arg("count"), py::arg("data"))
      .def("read_state", &read_state, py::arg("sequence"))
      .def("write_state", &write_state, py::arg("sequence"), py::arg("data"))
      .def("reserve_head", &Engine::reserve_head, py::arg("sequence"), py::arg("count"))
      .def("draft", &draft, py::arg("sequence"), py::arg("token"), py::arg("count"), py::arg("vocabulary"),
           py::arg("policy") = nullptr)
      .def("step", &step, py::arg("spans"), py::arg("seconds"), py::arg("poll"), py::arg("seen"));
}

}  // namespace llamacore
