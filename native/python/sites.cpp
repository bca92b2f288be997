#include "python/sites.hpp"

#include <array>

#include "python/arrays.hpp"

namespace gangline {
namespace {

constexpr size_t kSlots = 4096, kMostSites = 3072;
constexpr int kMostFrames = 32;
constexpr Py_ssize_t kLongestText = 160;  // characters; the protocol has a limit

// One instruction of one function. It keeps the code object alive, so that no other gets its
// address.
struct Site {
  PyObject* code;
  int instruction;
  const std::string* text;  // null for a library's frame
};

// A hash table with open addressing, since every call looks its site up. The GIL guards it.
std::array<Site, kSlots> sites;
size_t site_count = 0;

// The stable ABI has these two only as attributes, which take longer.
#ifdef Py_LIMITED_API
int instruction_of(nb::handle frame) {
  static PyObject* const name = PyUnicode_InternFromString("f_lasti");
  return PyLong_AsLong(nb::getattr(frame, name).ptr());
}

nb::object caller_of(nb::handle frame) {
  static PyObject* const name = PyUnicode_InternFromString("f_back");
  nb::object caller = nb::getattr(frame, name);
  return caller.is_none() ? nb::object() : caller;
}
#else
int instruction_of(nb::handle frame) { return PyFrame_GetLasti((PyFrameObject*)frame.ptr()); }

nb::object caller_of(nb::handle frame) {
  return nb::steal((PyObject*)PyFrame_GetBack((PyFrameObject*)frame.ptr()));
}
#endif

bool is_library(nb::handle frame) {
  const nb::object name = frame.attr("f_globals").attr("get")("__name__");
  const std::string module = std::string(text_of(name.ptr())) + ".";
  for (const char* package : {"gangline._ops.", "gangline.aio.", "gangline.elastic.",
                              "gangline.torch.", "torch.", "asyncio.", "contextlib."}) {
    if (module.starts_with(package)) return true;
  }
  return false;
}

// cloudpickle takes the file's name out of a function's code, and leaves it in its globals.
nb::object file_of(nb::handle frame) {
  const nb::object name = frame.attr("f_code").attr("co_filename");
  if (!name.equal(nb::str("<dynamic-code>"))) return name;
  return frame.attr("f_globals").attr("get")("__file__", name);
}

const std::string* describe(nb::handle frame) {
  const nb::str whole =
      nb::str("{}:{} in {}")
          .format(file_of(frame), frame.attr("f_lineno"), frame.attr("f_code").attr("co_name"));
  const nb::object end = whole[nb::slice(nb::int_(-kLongestText), nb::none(), nb::none())];
  return new std::string(nb::bytes(end.attr("encode")("utf-8", "replace")).c_str());
}

// Returns null if the site is new, and the table is full.
const Site* site_of(nb::handle frame) {
  auto* code = (PyObject*)PyFrame_GetCode((PyFrameObject*)frame.ptr());
  Py_DECREF(code);  // the frame holds it
  const int instruction = instruction_of(frame);
  auto slot = [&]() -> Site& {
    size_t index = (reinterpret_cast<uintptr_t>(code) >> 4) * 31 + instruction;
    for (;; ++index) {
      Site& site = sites[index % kSlots];
      if (!site.code || (site.code == code && site.instruction == instruction)) return site;
    }
  };
  if (Site& known = slot(); known.code) return &known;
  if (site_count >= kMostSites) return nullptr;
  const std::string* text = is_library(frame) ? nullptr : describe(frame);
  // That may have run a finalizer, and so another thread, which may have changed the table.
  if (site_count++ >= kMostSites) return nullptr;
  Py_INCREF(code);
  return &(slot() = {code, instruction, text});
}

}  // namespace

// The innermost frame is always a method of Group. Unlike the C API, sys._getframe can pass over it
// without making an object for it, which would take as long as all the rest.
const std::string* calling_site() {
  static PyObject* const get_frame = Py_XNewRef(PySys_GetObject("_getframe"));
  static PyObject* const one = PyLong_FromLong(1);
  nb::object frame = nb::steal(PyObject_Vectorcall(get_frame, &one, 1, nullptr));
  if (!frame.is_valid()) PyErr_Clear();  // a thread was started with that method as its function
  for (int depth = 0; frame.is_valid() && depth < kMostFrames; ++depth) {
    const Site* site = site_of(frame);
    if (!site || site->text) return site ? site->text : nullptr;
    frame = caller_of(frame);
  }
  return nullptr;
}

}  // namespace gangline
