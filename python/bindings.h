#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cfenv>
#include <chrono>
#include <exception>
#include <functional>
#include <string_view>
#include <thread>

#include "engine/drivers.h"

namespace llamacore {

namespace py = pybind11;

using Floats = py::array_t<float, py::array::c_style>;
using Bytes = py::array_t<uint8_t, py::array::c_style>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline int extent(const py::array& array, int axis) {
  require(array.ndim() == 2, "the array must have two dimensions");
  require(array.shape(axis) <= 1 << 24, "the array is longer than 16,777,216 on one side");
  return static_cast<int>(array.shape(axis));
}

// The back end writes only to its outputs.
inline Rows rows_of(const Floats& array) {
  return {const_cast<float*>(array.data()), extent(array, 0), extent(array, 1)};
}

py::class_<Gpu> bind_devices(py::module_& module);
void bind_gguf(py::module_& module);
void bind_sequence(py::module_& module);
void bind_draft_policy(py::module_& module);
void bind_engine(py::module_& module);
void bind_calibration(py::module_& module);
void bind_vision(py::module_& module);
void bind_sampler(py::module_& module);
void bind_kernels(py::module_& module, py::class_<Gpu>& gpu);

// Lets other Python threads run for a scope.
//
// A daemon thread that asks for the GIL during interpreter exit is unwound by force, which aborts the
// process if it meets a destructor. Such a thread is parked instead, as Python does itself from 3.14.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) { std::fegetenv(&callers_mode_); }
  ~WithoutGil() {
    park_if_unwound([this] { PyEval_RestoreThread(state_); });
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  // Runs Python's signal handlers and then `callback`, with the GIL and the caller's float mode. Either may
  // throw. Does so only every 50 ms, since taking the GIL from a busy thread costs 5.
  void poll(const std::function<void()>& callback) {
    if (std::chrono::steady_clock::now() - last_call_ < std::chrono::milliseconds(50)) return;
    call(callback);
  }

  void call(const std::function<void()>& callback) {
    std::exception_ptr error;
    std::fenv_t own_mode{};
    std::fegetenv(&own_mode);
    std::fesetenv(&callers_mode_);
    park_if_unwound([&] {
      PyEval_RestoreThread(state_);
      try {
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
        callback();
      } catch (const std::exception&) {  // which a forced unwind is not
        error = std::current_exception();
      }
    });
    state_ = PyEval_SaveThread();
    std::fesetenv(&own_mode);
    last_call_ = std::chrono::steady_clock::now();
    if (error) std::rethrow_exception(error);
  }

 private:
  template <class Work>
  void park_if_unwound(const Work& work) {
    const auto park = [](WithoutGil* /*self*/) {
      while (true) std::this_thread::sleep_for(std::chrono::hours(1));
    };
    std::unique_ptr<WithoutGil, decltype(park)> guard(this, park);
    work();
    std::ignore = guard.release();
  }

  PyThreadState* state_;
  std::fenv_t callers_mode_{};
  std::chrono::steady_clock::time_point last_call_ = std::chrono::steady_clock::now();
};

using TypeNames = std::pair<std::string, std::string>;  // of keys and values

inline CacheTypes cache_types(const TypeNames& names) {
  const auto named = [](const std::string& name) {
    if (name == "f16") return CacheType::kF16;
    if (name == "q8_0") return CacheType::kQ8_0;
    if (name == "q4_0") return CacheType::kQ4_0;
    throw std::invalid_argument("there is no cache type '" + name + "'");
  };
  return {named(names.first), named(names.second)};
}

// `errors` says what becomes of bytes that are not UTF-8.
inline py::str decode(std::string_view bytes, const char* errors) {
  PyObject* text = PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), errors);
  if (text == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::str>(text);
}

}  // namespace llamacore
