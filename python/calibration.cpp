// What llamacore.quantizing needs to calibrate: the inputs of each matrix, and rounding with error feedback.
#include "base/float_mode.h"
#include "bindings.h"
#include "cpu/dispatch.h"
#include "cpu/feedback.h"
#include "engine/stepper.h"

namespace llamacore {
namespace {

// Returns body(poll), run as the engine would run it.
template <class Body>
auto interruptibly(const Body& body) {
  WithoutGil released;
  const FloatMode mode;
  return body([&] { released.poll([] {}); });
}

Rows sums_of(const Floats& sums) {
  const Rows rows = rows_of(sums);
  require(rows.count >= rows.width && rows.width > 0 && rows.width % 32 == 0,
          "a covariance must start with a square, whose side is a multiple of 32");
  return rows;
}

// Each input's matrices, its rows end to end, and the rest of Trap::Input.
py::list advance_text(Stepper& stepper, Stepper::Text& text, const std::set<std::string>& wanted) {
  py::list out;
  for (const auto& [names, input] :
       interruptibly([&](auto poll) { return stepper.advance(text, wanted, poll); })) {
    out.append(py::make_tuple(std::vector(names.begin(), names.end()),
                              Floats(std::ssize(input.rows), input.rows.data()), input.has_opening,
                              input.added_bias));
  }
  return out;
}

void run_texts_to(Stepper& stepper, const std::vector<Stepper::Text*>& texts, int block) {
  require(std::ranges::count(texts, nullptr) == 0, "a text cannot be None");
  interruptibly([&](auto poll) { stepper.run_to(texts, block, poll); });
}

Floats by_token(const Stepper::Text& text, const std::vector<float>& values) {
  const size_t count = text.batch.slots.size();
  return Floats({count, values.size() / count}, values.data());
}

Floats next_stream(Stepper& stepper, Stepper::Text& text) {
  return by_token(text, interruptibly([&](auto poll) { return stepper.next_stream(text, poll); }));
}

Floats finish_text(Stepper& stepper, Stepper::Text& text) {
  Floats out({static_cast<int>(text.batch.slots.size()), stepper.spec().vocab_size});
  float* logits = out.mutable_data();
  interruptibly([&](auto poll) { stepper.finish(logits, text, poll); });
  return out;
}

void replace_tensor(Stepper& stepper, const std::string& tensor, const std::string& format,
                    const Bytes& raw) {
  const std::span bytes(raw.data(), raw.size());
  interruptibly([&](auto /*poll*/) { stepper.replace(tensor, format_named(format), bytes); });
}

void add_inputs(CpuBackend& cpu, Floats& sums, const Floats& x) {
  const Rows all = sums_of(sums), rows = rows_of(x);
  require(sums.writeable() && rows.width == all.count, "the inputs cannot be added to this covariance");
  interruptibly([&](auto /*poll*/) { add_covariance(cpu, all, rows); });
}

std::unique_ptr<Feedback> factor_covariance(CpuBackend& cpu, const Floats& sums,
                                            const std::vector<float>& damping) {
  const Rows all = sums_of(sums);
  require(std::ssize(damping) == all.width, "the damping must have one value for each column");
  return interruptibly([&](auto poll) { return std::make_unique<Feedback>(cpu, all, damping, poll); });
}

py::tuple round_rows(const Feedback& feedback, CpuBackend& cpu, const Floats& x, const std::string& name) {
  const Format& format = format_named(name);
  const Rows in = rows_of(x);
  Bytes out({static_cast<size_t>(in.count), format.bytes(in.width)});
  uint8_t* bytes = out.mutable_data();
  const double cost =
      interruptibly([&](auto poll) { return feedback.quantize(cpu, bytes, format, in, poll); });
  return py::make_tuple(out, cost);
}

}  // namespace

void bind_calibration(py::module_& module) {
  module.def("add_covariance", &add_inputs, py::arg("cpu"), py::arg("sums").noconvert(), py::arg("x"));

  py::class_<Feedback>(module, "Feedback")
      .def(py::init(&factor_covariance), py::arg("cpu"), py::arg("sums"), py::arg("damping"))
      .def("quantize", &round_rows, py::arg("cpu"), py::arg("x"), py::arg("format"));

  py::class_<Stepper::Text>(module, "SteppedText")
      .def_property_readonly("block", [](const Stepper::Text& text) { return text.state.block; })
      .def_property_readonly("stream",
                             [](const Stepper::Text& text) { return by_token(text, text.state.x); });

  py::class_<Stepper>(module, "Stepper")
      .def(py::init([](const Gguf& file, const std::string& isa, int threads) {
             const FloatMode mode;
             return std::make_unique<Stepper>(
                 file, std::make_unique<CpuBackend>(kernel_set_named(isa), threads, /*rounded=*/true));
           }),
           py::arg("file"), py::arg("isa"), py::arg("threads"))
      .def_property_readonly("tensors", &Stepper::tensors)
      .def_property_readonly(
          "generates",
          [](const Stepper& s) { return s.spec().causal && s.spec().output_widths[kLogits] != 0; })
      .def("bytes_for", &Stepper::bytes_for, py::arg("tokens"))
      .def(
          "start", [](const Stepper& s, const std::vector<int32_t>& tokens) { return s.start(tokens); },
          py::arg("tokens"), py::keep_alive<0, 1>())
      .def("advance", &advance_text, py::arg("text"), py::arg("wanted"))
      .def("run_to", &run_texts_to, py::arg("texts"), py::arg("block"))
      .def("next_stream", &next_stream, py::arg("text"))
      .def("finish", &finish_text, py::arg("text"))
      .def("replace", &replace_tensor, py::arg("tensor"), py::arg("format"), py::arg("raw"))
      .def("restore", &Stepper::restore, py::arg("tensor"));
}

}  // namespace llamacore
