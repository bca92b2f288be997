#include "python/arrays.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <bit>
#include <system_error>

#include "transport/shared_heap.hpp"

namespace gangline {
namespace {

// In the order of Dtype. numpy has no number for bfloat16, which another package adds to it.
constexpr std::array<int, kDtypeNames.size()> kNumpyTypes{
    NPY_BOOL,   NPY_INT8, NPY_UINT8,  NPY_INT16,   NPY_UINT16,  NPY_INT32,  NPY_UINT32, NPY_INT64,
    NPY_UINT64, NPY_HALF, NPY_NOTYPE, NPY_FLOAT32, NPY_FLOAT64, NPY_CFLOAT, NPY_CDOUBLE};

Dtype integer(size_t bytes, bool is_unsigned) {
  return Dtype(int(Dtype::i8) + 2 * std::countr_zero(bytes) + is_unsigned);
}

bool is_named(PyTypeObject* type, std::initializer_list<std::string_view> names) {
  const nb::object name = nb::steal(PyType_GetName(type));
  if (!name.is_valid()) throw nb::python_error();
  return std::ranges::count(names, text_of(name.ptr())) > 0;
}

std::optional<Dtype> dtype_of(PyArrayObject* array) {
  const int type = PyArray_TYPE(array);
  if (PyTypeNum_ISINTEGER(type))
    return integer(PyArray_ITEMSIZE(array), PyTypeNum_ISUNSIGNED(type));
  if (auto found = std::ranges::find(kNumpyTypes, type); found != kNumpyTypes.end()) {
    return Dtype(found - kNumpyTypes.begin());
  }
  static int bfloat16 = NPY_NOTYPE;  // its number, once it has been seen
  if (type != bfloat16 && !is_named(PyArray_DESCR(array)->typeobj, {"bfloat16"})) return {};
  bfloat16 = type;
  return Dtype::bf16;
}

bool add_numpy(PyArrayObject* array, Call& call, ArenaVector<View>& views) {
  const auto dtype = dtype_of(array);
  if (!dtype) return false;
  const size_t axes = PyArray_NDIM(array);
  View& view = views.emplace_back(
      call.arena, PyArray_DATA(array), *dtype, std::span<const int64_t>(PyArray_DIMS(array), axes),
      std::span<const int64_t>(PyArray_STRIDES(array), axes), PyArray_ISBYTESWAPPED(array));
  view.writable = PyArray_ISWRITEABLE(array);
  return true;
}

// The parts of version 1 of DLPack's C exchange API that describe a tensor. It lets the engine read
// a tensor without running Python code and without being built against PyTorch.
struct DlTensor {
  void* data;
  int32_t device_type, device_id, axes;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // strides count elements
  uint64_t byte_offset;
};

struct DlExchange {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*describe)(void* object, DlTensor*);
};

constexpr int32_t kDlCpu = 1, kDlPinned = 3;

std::optional<Dtype> dtype_of(const DlTensor& tensor) {
  enum Code { kInt, kUnsigned, kFloat, kBfloat = 4, kComplex, kBool };
  const int code = tensor.code, bits = tensor.bits;
  if (tensor.lanes != 1 || bits < 8) return std::nullopt;
  if (code == kInt || code == kUnsigned) return integer(bits / 8, code == kUnsigned);
  if (code == kFloat) return bits == 16 ? Dtype::f16 : bits == 32 ? Dtype::f32 : Dtype::f64;
  if (code == kComplex && bits >= 64) return bits == 64 ? Dtype::c64 : Dtype::c128;
  if (code == kBfloat) return Dtype::bf16;
  return code == kBool ? std::optional(Dtype::b8) : std::nullopt;
}

// Found once the program has imported PyTorch, and then kept for the life of the process.
struct Torch {
  const void *tensor = nullptr, *parameter = nullptr;
  const DlExchange* exchange = nullptr;  // null in a PyTorch that is too old to have it
  PyObject *is_neg = nullptr, *is_conj = nullptr;
} torch;

void find_torch(PyObject* object) {
  if (!is_named(Py_TYPE(object), {"Tensor", "Parameter"})) return;
  PyObject* found = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!found) return;
  const nb::handle module(found);
  const nb::object tensor = module.attr("Tensor");
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  torch.parameter = nb::object(module.attr("nn").attr("Parameter")).ptr();
  torch.is_neg = nb::object(tensor.attr("is_neg")).release().ptr();
  torch.is_conj = nb::object(tensor.attr("is_conj")).release().ptr();
  torch.tensor = tensor.ptr();
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
  auto* exchange =
      static_cast<DlExchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange->major == 1 && exchange->describe) torch.exchange = exchange;
}

bool is_true(PyObject* method, PyObject* tensor) {
  PyObject* answer = PyObject_Vectorcall(method, &tensor, 1, nullptr);
  if (!answer) throw nb::python_error();
  return nb::steal(answer).is(Py_True);
}

// Subclasses, which may not keep their values in their own memory, are left to Python. So is any
// tensor that cannot be used as it lies, since Python's messages say why.
bool add_tensor(PyObject* object, Call& call, ArenaVector<View>& views) {
  if (!torch.tensor) find_torch(object);
  if (!torch.exchange || !is_torch_tensor(object)) return false;
  if (is_true(torch.is_neg, object)) return false;
  DlTensor tensor;
  if (torch.exchange->describe(object, &tensor) != 0) return PyErr_Clear(), false;
  const auto dtype = dtype_of(tensor);
  const size_t axes = tensor.axes;
  if (tensor.device_type != kDlCpu && tensor.device_type != kDlPinned) return false;
  if (!dtype || axes > kMostAxes) return false;
  std::array<int64_t, kMostAxes> strides;
  for (size_t axis = 0; axis < axes; ++axis)
    strides[axis] = tensor.strides[axis] * item_size(*dtype);
  const View view(call.arena, static_cast<std::byte*>(tensor.data) + tensor.byte_offset, *dtype,
                  {tensor.shape, axes}, {strides.data(), axes});
  if (view.size && !tensor.data) {
    throw Refusal(Refusal::Kind::type,
                  "this tensor has no memory; its storage may have been freed");
  }
  if (*dtype >= Dtype::c64 && is_true(torch.is_conj, object)) return false;
  if (call.inputs.empty() && call.outputs.empty()) call.tensors = true;
  views.push_back(view);
  return true;
}

// Takes over the reference to `dtype`.
nb::object numpy_array(PyArray_Descr* dtype, std::span<const int64_t> shape, std::byte* data,
                       nb::capsule owner) {
  nb::object array = nb::steal(PyArray_NewFromDescr(
      &PyArray_Type, dtype, shape.size(), shape.data(), nullptr, data, NPY_ARRAY_CARRAY, nullptr));
  if (!array.is_valid() || PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()),
                                                 owner.release().ptr()) < 0) {
    throw nb::python_error();
  }
  return array;
}

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

std::string_view text_of(PyObject* value) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(value, &size);
  if (text) return {text, size_t(size)};
  PyErr_Clear();
  return {};
}

bool is_torch_tensor(PyObject* object) {
  return Py_TYPE(object) == torch.tensor || Py_TYPE(object) == torch.parameter;
}

bool add_view(PyObject* object, Call& call, ArenaVector<View>& views) {
  const bool added = PyArray_CheckExact(object)
                         ? add_numpy(reinterpret_cast<PyArrayObject*>(object), call, views)
                         : add_tensor(object, call, views);
  if (added) views.back().index = call.inputs.size() + call.outputs.size() - 1;
  return added;
}

nb::object shared_bytes(size_t size) {
  std::unique_ptr<SharedArray> memory;
  try {
    const nb::gil_scoped_release without_gil;
    memory = std::make_unique<SharedArray>(size);
  } catch (const std::system_error&) {
    return nb::none();
  }
  std::byte* data = memory->data();
  nb::capsule owner(memory.release(), [](void* array) noexcept { delete (SharedArray*)array; });
  return numpy_array(PyArray_DescrFromType(NPY_UINT8), std::array{int64_t(size)}, data, owner);
}

nb::object to_numpy(Result& result, nb::handle hooks) {
  const View& view = result.view;
  nb::capsule owner(result.memory.release(), [](void* data) noexcept { std::free(data); });
  auto* dtype = view.dtype == Dtype::bf16
                    ? reinterpret_cast<PyArray_Descr*>(hooks.attr("bfloat16")().release().ptr())
                    : PyArray_DescrFromType(kNumpyTypes[size_t(view.dtype)]);
  return numpy_array(dtype, view.shape, view.data, owner);
}

}  // namespace gangline
