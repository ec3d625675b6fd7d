#include "engine/draft_policy.h"

#include "bindings.h"

namespace llamacore {

void bind_draft_policy(py::module_& module) {
  module.attr("MOST_HEAD_DRAFTS") = kMostHeadDrafts;
  py::class_<DraftCosts>(module, "DraftCosts")
      .def(py::init<>())
      .def("choose", &DraftCosts::choose, py::arg("chance"))
      .def("record", &DraftCosts::record, py::arg("drafts"), py::arg("seconds"), py::arg("start"),
           py::arg("end"));
  py::class_<DraftPolicy>(module, "DraftPolicy")
      .def(py::init<bool>(), py::kw_only(), py::arg("timed") = true)
      .def_readonly("drafted", &DraftPolicy::drafted)
      .def_readonly("accepted", &DraftPolicy::accepted)
      .def("worthwhile", &DraftPolicy::worthwhile, py::arg("least_chance"))
      .def(
          "begin", [](DraftPolicy& self, int most, double least) { return self.begin(most, least); },
          py::arg("most"), py::arg("least_chance"))
      .def("offer", &DraftPolicy::offer, py::arg("token"), py::arg("margin"))
      .def_property_readonly("verified", &DraftPolicy::verified)
      .def("learn", &DraftPolicy::learn, py::arg("drafts"), py::arg("right"), py::arg("next"))
      .def("vocabulary", &DraftPolicy::vocabulary, py::arg("vocab_size"));
}

}  // namespace llamacore
