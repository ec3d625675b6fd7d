#include "kv/sequence.h"

#include "bindings.h"
#include "model/adapter.h"

namespace llamacore {
namespace {

// For each page table: a position's bytes, the size of the window, and the two ends of the gap.
py::list page_tables_of(const Sequence& sequence) {
  py::list out;
  for (const PageTable& table : sequence.page_tables())
    out.append(py::make_tuple(table.token_bytes(), table.window().size, table.gap().first, table.gap().end));
  return out;
}

}  // namespace

void bind_sequence(py::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;

  py::class_<Adapter, std::shared_ptr<Adapter>>(module, "Adapter").doc() =
      "A LoRA adapter, loaded for one engine.";

  py::class_<Sequence>(module, "Sequence")
      .def("__len__", &Sequence::length)
      .def_property_readonly("page_tables", &page_tables_of)
      .def_property_readonly("state_bytes", &Sequence::state_bytes)
      .def("bytes_for", &Sequence::bytes_for, py::arg("tokens"))
      .def("fork", &Sequence::fork)
      .def("reserve", &Sequence::reserve, py::arg("count"), py::arg("drafts") = 0)
      .def("drop_spare_states", &Sequence::drop_spare_states)
      .def("drop_draft_cache", [](Sequence& self) { self.draft_cache = nullptr; })
      .def("reach", &Sequence::reach, py::arg("length"))
      .def("truncate", &Sequence::truncate, py::arg("length"))
      .def("adopt", &Sequence::adopt, py::arg("other"), py::arg("length"))
      .def("restore", &Sequence::restore, py::arg("length"), py::arg("gap_ends"));
}

}  // namespace llamacore
