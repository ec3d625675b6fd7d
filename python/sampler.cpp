#include "sample/sampler.h"

#include "bindings.h"
#include "sample/sample_stream.h"

namespace llamacore {

void bind_sampler(py::module_& module) {
  py::class_<Pieces, std::shared_ptr<Pieces>>(module, "Pieces")
      .def(py::init<std::vector<std::string>>(), py::arg("bytes"));

  py::class_<DrySettings>(module, "DrySettings")
      .def(py::init<double, double, int, int, std::vector<std::string>, std::shared_ptr<Pieces>>(),
           py::kw_only(), py::arg("multiplier"), py::arg("base"), py::arg("allowed_length"),
           py::arg("last_n"), py::arg("breakers"), py::arg("pieces"));

  using S = SamplerSettings;
  py::class_<S>(module, "SamplerSettings")
      .def(py::init<>())
      .def_readwrite("temperature", &S::temperature)
      .def_readwrite("top_k", &S::top_k)
      .def_readwrite("typical_p", &S::typical_p)
      .def_readwrite("top_p", &S::top_p)
      .def_readwrite("min_p", &S::min_p)
      .def_readwrite("xtc_probability", &S::xtc_probability)
      .def_readwrite("xtc_threshold", &S::xtc_threshold)
      .def_readwrite("mirostat", &S::mirostat)
      .def_readwrite("mirostat_tau", &S::mirostat_tau)
      .def_readwrite("mirostat_eta", &S::mirostat_eta)
      .def_readwrite("repeat_penalty", &S::repeat_penalty)
      .def_readwrite("repeat_last_n", &S::repeat_last_n)
      .def_readwrite("presence_penalty", &S::presence_penalty)
      .def_readwrite("frequency_penalty", &S::frequency_penalty)
      .def_readwrite("dry", &S::dry)
      .def_readwrite("logit_bias", &S::logit_bias)
      .def_readwrite("seed", &S::seed)
      .def_readwrite("end_tokens", &S::end_tokens);

  py::class_<Sampler>(module, "Sampler")
      .def(py::init<S, std::vector<int32_t>>(), py::arg("settings"), py::arg("history"))
      .def_property_readonly("seconds", &Sampler::seconds)
      .def(
          "sample",
          [](Sampler& self, const Floats& logits) {
            return self.sample({logits.data(), static_cast<size_t>(logits.size())});
          },
          py::arg("logits"))
      .def(
          "probabilities",
          [](Sampler& self, const Floats& logits) {
            Floats out(logits.size());
            self.probabilities(out.mutable_data(), {logits.data(), static_cast<size_t>(logits.size())});
            return out;
          },
          py::arg("logits"));

  py::class_<SampleStream>(module, "SampleStream")
      .def(py::init<Sampler, std::optional<int>>(), py::arg("sampler"), py::arg("alternatives"))
      .def_property_readonly("seconds", &SampleStream::seconds)
      .def_property_readonly("ended", &SampleStream::ended)
      .def("allow", &SampleStream::allow, py::arg("masks"))
      .def(
          "sample",
          [](SampleStream& samples, const Floats& logits, const Floats& own) {
            if (logits.size() != own.size()) throw std::invalid_argument("the two rows differ in length");
            const auto size = static_cast<size_t>(own.size());
            samples.sample({logits.data(), size}, {own.data(), size});
          },
          py::arg("logits"), py::arg("own"))
      .def("check", &SampleStream::check)
      .def(
          "since",
          [](const SampleStream& samples, size_t first) {
            py::list out;
            for (size_t i = first; i < samples.all().size(); ++i) {
              const SampledToken& sampled = samples.all()[i];
              out.append(py::make_tuple(sampled.token, sampled.logprob, sampled.best));
            }
            return out;
          },
          py::arg("first"));
}

}  // namespace llamacore
