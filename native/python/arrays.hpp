// Python's arrays, as the engine sees them.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "collective/payload.hpp"

namespace gangline {

namespace nb = nanobind;

void import_numpy();

template <class Enum, size_t N>
std::optional<Enum> find_name(const std::array<std::string_view, N>& names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? std::nullopt : std::optional(Enum(found - names.begin()));
}

// An all-reduce that needs nothing from Python: in place, on one array or a list of one dtype, all
// of them plain, writable, C-contiguous numpy arrays that do not overlap.
class PlainReduction {
 public:
  // Returns false for any other call, which then takes the general way.
  bool read(nb::handle arrays, nb::handle op);

  std::span<const Piece> pieces() const {
    return list_.is_valid() ? std::span(many_) : std::span(&one_, 1);
  }

  Signature signature;
  const Reducer* reducer = nullptr;

 private:
  bool read_array(PyObject*, Piece&);

  nb::object list_;  // a copy, so that no other thread can take its arrays away
  Piece one_;
  std::vector<Piece> many_;
};

// A payload that Python describes: a list of (source, target), each a contiguous numpy array or
// None, or else an object with `nbytes`, `open(chunk) -> address` and `close(chunk)`.
class PythonPayload {
 public:
  PythonPayload(Communicator&, nb::handle description);

  Payload* get() const { return payload_.get(); }  // null for None

 private:
  std::vector<Piece> pieces_;
  std::unique_ptr<Payload> payload_;
};

}  // namespace gangline
