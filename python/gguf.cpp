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

py::dict value_types(const Gguf& file) {
  py::dict out;
  for (const Entry& entry : file.entries()) out[decode(entry.key, "surrogateescape")] = entry.type;
  return out;
}

Bytes read_rows(const Tensor& tensor, size_t first, size_t count) {
  const size_t row_bytes = tensor.format->bytes(tensor.shape.empty() ? 1 : tensor.shape.back());
  const size_t rows = row_bytes == 0 ? 0 : tensor.bytes / row_bytes;
  if (first > rows || count > rows - first) throw py::index_error("the tensor has no such rows");
  Bytes out({count, row_bytes});
  tensor.file->read(out.mutable_data(), tensor.offset + first * row_bytes, count * row_bytes);
  return out;
}

}  // namespace

void bind_gguf(py::module_& module) {
  py::class_<Tensor>(module, "Tensor")
      .def_property_readonly("name", [](const Tensor& t) { return decode(t.name, "surrogateescape"); })
      .def_property_readonly("format", [](const Tensor& t) { return t.format->name; })
      .def_property_readonly("shape", [](const Tensor& t) { return py::tuple(py::cast(t.shape)); })
      .def_readonly("nbytes", &Tensor::bytes)
      .def("read", &read_rows, py::arg("first_row"), py::arg("rows"));

  py::class_<Gguf>(module, "Gguf")
      .def(py::init<const std::string&>(), py::arg("path"))
      .def_property_readonly("version", &Gguf::version)
      .def_property_readonly("metadata", &metadata)
      .def_property_readonly("value_types", &value_types)
      .def_property_readonly("tensors", &Gguf::tensors, py::return_value_policy::copy);
}

}  // namespace llamacore
