#include <cerrno>

#include "base/error.h"
#include "bindings.h"

namespace llamacore {
namespace {

void set_error(const char* name, const char* message) {
  py::set_error(py::module_::import("llamacore.errors").attr(name), decode(message, "backslashreplace"));
}

void translate(
    std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param): pybind11's signature
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const ModelFileError& error) {
    set_error("ModelFileError", error.what());
  } catch (const UnsupportedModelError& error) {
    set_error("UnsupportedModelError", error.what());
  } catch (const OutOfMemoryError& error) {
    set_error("OutOfMemoryError", error.what());
  } catch (const DeviceError& error) {
    set_error("DeviceError", error.what());
  } catch (const std::bad_alloc&) {
    set_error("OutOfMemoryError", "the system refused more memory");
  } catch (const OsError& error) {
    errno = error.code;
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.what());
  }
}

}  // namespace
}  // namespace llamacore

PYBIND11_MODULE(_core, module) {
  pybind11::register_local_exception_translator(llamacore::translate);
  llamacore::bind_gguf(module);
  llamacore::bind_sampler(module);
  auto gpu = llamacore::bind_devices(module);
  llamacore::bind_vision(module);
  llamacore::bind_sequence(module);
  llamacore::bind_draft_policy(module);
  llamacore::bind_engine(module);
  llamacore::bind_kernels(module, gpu);
  llamacore::bind_calibration(module);
}
