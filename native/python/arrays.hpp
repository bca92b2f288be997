// Converts between Python's arrays and the engine's views. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "collective/call.hpp"

namespace gangline {

namespace nb = nanobind;

void import_numpy();

// Empty unless `value` is a string of valid Unicode.
std::string_view text_of(PyObject* value);

// Adds a view of a numpy array or a PyTorch CPU tensor to `views`. Returns false for any other
// object, which Python code must first convert to one of those.
bool add_view(PyObject*, Call&, ArenaVector<View>& views);

bool is_torch_tensor(PyObject*);  // of a kind that `add_view` takes

// Returns a numpy array that takes over the result's memory. `hooks.bfloat16()` gives that dtype.
nb::object to_numpy(Result&, nb::handle hooks);

// A new numpy array of bytes in a SharedArray, or None if there is no such memory to be had.
nb::object shared_bytes(size_t size);

// Holds the GIL, on any thread.
class WithGil {
 public:
  WithGil() : state_(PyGILState_Ensure()) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace gangline
