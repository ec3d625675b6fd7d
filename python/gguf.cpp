#include "gguf/gguf.h"

#include "bindings.h"

namespace llamacore {
namespace {

py::object to_python(const Scalar& value) {
  if (const auto* bytes = std::get_if<std::string_view>(&value)) return decode(*bytes, "surrogateescape");
  return py::cast(value);
}

py::dict metadata(const Gguf& file) {
  py::dict out;
  for (const Entry& entry : file.entries()) {
    const py::tuple items(entry.items.size());
    for (size_t i = 0; i < entry.items.size(); ++i) items[i] = to_python(entry.items[i]);
    out[decode(entry.key, "surrogateescape")] = entry.is_array ? py::object(items) : py::object(items[0]);
  }
  return out;
}

}  // namespace

void bind_gguf(py::module_& module) {
  py::class_<Tensor>(module, "Tensor")
      .def_property_readonly("name", [](const Tensor& t) { return decode(t.name, "surrogateescape"); })
      .def_property_readonly("format", [](const Tensor& t) { return t.format->name; })
      .def_property_readonly("shape", [](const Tensor& t) { return py::tuple(py::cast(t.shape)); })
      .def_readonly("nbytes", &Tensor::bytes);

  py::class_<Gguf>(module, "Gguf")
      .def(py::init<const std::string&>(), py::arg("path"))
      .def_property_readonly("version", &Gguf::version)
      .def_property_readonly("metadata", &metadata)
      .def_property_readonly("tensors", &Gguf::tensors, py::return_value_policy::copy);
}

}  // namespace llamacore
