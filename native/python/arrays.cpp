#include "python/arrays.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <bit>

namespace gangline {
namespace {

std::optional<Dtype> dtype_of(PyArrayObject* array) {
  const int type = PyArray_TYPE(array);
  switch (type) {
    case NPY_BOOL:
      return Dtype::b8;
    case NPY_HALF:
      return Dtype::f16;
    case NPY_FLOAT:
      return Dtype::f32;
    case NPY_DOUBLE:
      return Dtype::f64;
    case NPY_CFLOAT:
      return Dtype::c64;
    case NPY_CDOUBLE:
      return Dtype::c128;
  }
  if (PyTypeNum_ISINTEGER(type)) {
    const int doublings = std::countr_zero(size_t(PyArray_ITEMSIZE(array)));
    return Dtype(int(Dtype::i8) + 2 * doublings + PyTypeNum_ISUNSIGNED(type));
  }
  if (std::string_view(PyArray_DESCR(array)->typeobj->tp_name).ends_with("bfloat16"))
    return Dtype::bf16;
  return std::nullopt;
}

bool overlap(std::vector<Piece> pieces) {
  std::erase_if(pieces, [](const Piece& piece) { return piece.size == 0; });
  std::ranges::sort(pieces, {}, &Piece::source);
  return std::ranges::adjacent_find(pieces, [](const Piece& a, const Piece& b) {
           return a.source + a.size > b.source;
         }) != pieces.end();
}

Buffer buffer_or_none(nb::handle object) {
  if (object.is_none()) return {};
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  if (!PyArray_Check(object.ptr()) || !PyArray_IS_C_CONTIGUOUS(array)) {
    throw nb::type_error("expected a contiguous numpy array");
  }
  return {static_cast<std::byte*>(PyArray_DATA(array)), size_t(PyArray_NBYTES(array))};
}

// Chunks that Python stages in host memory, for an array on a GPU.
class StagedPayload final : public Payload {
 public:
  StagedPayload(Communicator& lane, nb::handle stage)
      : Payload(nb::cast<size_t>(stage.attr("nbytes"))), lane_(lane), stage_(stage) {}

  Buffer open(size_t chunk) override {
    Visit visit(lane_);
    return {reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(stage_.attr("open")(chunk))),
            size_of(chunk)};
  }

  void close(size_t chunk) override {
    Visit visit(lane_);
    stage_.attr("close")(chunk);
  }

 private:
  struct Visit {
    explicit Visit(Communicator& visited) : lane((visited.set_waiting_for_device(true), visited)) {}
    ~Visit() { lane.set_waiting_for_device(false); }
    Communicator& lane;
    nb::gil_scoped_acquire gil;
  };

  Communicator& lane_;
  nb::handle stage_;
};

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

bool PlainReduction::read(nb::handle arrays, nb::handle op_name) {
  if (!PyUnicode_CheckExact(op_name.ptr()) || !PyUnicode_IS_ASCII(op_name.ptr())) return false;
  const auto op = find_name<Op>(kOpNames, {static_cast<const char*>(PyUnicode_DATA(op_name.ptr())),
                                           size_t(PyUnicode_GET_LENGTH(op_name.ptr()))});
  if (!op) return false;
  signature = Signature(Kind::all_reduce, *op);
  if (PyList_CheckExact(arrays.ptr())) {
    list_ = nb::tuple(arrays);
    many_.resize(nb::len(list_));
    for (size_t i = 0; i < many_.size(); ++i) {
      if (!read_array(PyTuple_GET_ITEM(list_.ptr(), i), many_[i])) return false;
    }
    if (many_.empty() || overlap(many_)) return false;
  } else if (!read_array(arrays.ptr(), one_)) {
    return false;
  }
  reducer = &reducer_for(signature.dtype, *op);
  return bool(*reducer);
}

bool PlainReduction::read_array(PyObject* object, Piece& piece) {
  if (!PyArray_CheckExact(object)) return false;
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  if (!PyArray_ISCARRAY(array)) return false;
  const auto dtype = dtype_of(array);
  if (!dtype || (signature.arrays > 0 && *dtype != signature.dtype)) return false;
  signature.add_array(*dtype, {PyArray_DIMS(array), size_t(PyArray_NDIM(array))});
  auto* data = static_cast<std::byte*>(PyArray_DATA(array));
  piece = {data, data, size_t(PyArray_NBYTES(array))};
  return true;
}

PythonPayload::PythonPayload(Communicator& lane, nb::handle description) {
  if (description.is_none()) return;
  if (!nb::isinstance<nb::list>(description)) {
    payload_ = std::make_unique<StagedPayload>(lane, description);
    return;
  }
  for (nb::handle pair : description) {
    const Buffer source = buffer_or_none(pair[0]), target = buffer_or_none(pair[1]);
    if (source.data() && target.data() && source.size() != target.size()) {
      throw nb::value_error("a source and its target differ in size");
    }
    pieces_.push_back({source.data(), target.data(), std::max(source.size(), target.size())});
  }
  payload_ = std::make_unique<HostPayload>(lane, pieces_);
}

}  // namespace gangline
