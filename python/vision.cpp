#include "bindings.h"
#include "cpu/cpu_backend.h"
#include "cpu/dispatch.h"
#include "vision/encoder.h"

namespace llamacore {
namespace {

using Ints = py::array_t<int32_t, py::array::c_style>;

template <class Number>
std::span<const Number> values_of(const py::array_t<Number, py::array::c_style>& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

// The engine never drops the last copy of a span, so the array is released with the GIL.
ImageSpan image_span(int start, int count, int columns, const std::string& attention,
                     std::optional<Floats> rows) {
  if (attention != "causal" && attention != "sliding" && attention != "all")
    throw std::invalid_argument("an image cannot have the attention '" + attention + "'");
  const auto bidirectional = attention == "all"       ? ImageSpan::kAllLayers
                             : attention == "sliding" ? ImageSpan::kSlidingLayers
                                                      : ImageSpan::kNowhere;
  if (!rows) return {start, count, columns, bidirectional, {}, nullptr};
  const auto owner = std::make_shared<Floats>(std::move(*rows));
  return {start, count, columns, bidirectional, values_of(*owner), owner};
}

std::unique_ptr<VisionEncoder> load_encoder(const Gguf& file, const std::string& isa, int threads,
                                            const Gpu* gpu, const py::function& progress) {
  WithoutGil released;
  auto host = std::make_unique<CpuBackend>(kernel_set_named(isa), threads, /*rounded=*/true);
  return std::make_unique<VisionEncoder>(file, std::move(host), gpu != nullptr ? gpu->backend() : nullptr,
                                         [&](size_t done) { released.poll([&] { progress(done); }); });
}

Floats encode(VisionEncoder& encoder, const Floats& pixels, const std::optional<Floats>& positions,
              const Ints& places, std::vector<int> windows, const py::function& poll) {
  const VisionSpec& spec = encoder.spec();
  const Patches patches{static_cast<int>(pixels.shape(0)), values_of(pixels),
                        positions ? values_of(*positions) : std::span<const float>(), values_of(places),
                        std::move(windows)};
  Floats out(std::array<py::ssize_t, 3>{spec.planes, patches.count / spec.merged, spec.result_width});
  float* planes = out.mutable_data();
  {
    WithoutGil released;
    encoder.encode(planes, patches, [&] { released.poll([&] { poll(); }); });
  }
  return out;
}

}  // namespace

void bind_vision(py::module_& module) {
  py::class_<ImageSpan>(module, "ImageSpan")
      .def(py::init(&image_span), py::arg("start"), py::arg("count"), py::arg("columns"),
           py::arg("attention"), py::arg("rows"));

  py::class_<VisionEncoder>(module, "VisionEncoder")
      .def(py::init(&load_encoder), py::arg("file"), py::kw_only(), py::arg("isa"), py::arg("threads"),
           py::arg("gpu"), py::arg("progress"))
      .def_property_readonly("on_gpu", &VisionEncoder::on_gpu)
      .def("encode", &encode, py::arg("pixels"), py::arg("positions"), py::arg("places"), py::arg("windows"),
           py::arg("poll"));
}

}  // namespace llamacore
