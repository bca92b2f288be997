#include "python/calls.hpp"

#include <algorithm>

#include "python/device.hpp"
#include "python/sites.hpp"

namespace gangline {

PyObject* fault_type = nullptr;

namespace {

// The positional arguments of `run` and `submit` that follow the kind. A collective leaves out the
// options that it does not have, and a message has other options in their place.
enum Argument { kX, kOut, kTimeout, kOp, kRoot, kCompress, kTag = kOp, kDestination, kSource };

constexpr size_t kMostWithGil = 8 * KiB;  // of a call's arrays together

[[noreturn]] void refuse_type(const std::string& message) {
  throw Refusal(Refusal::Kind::type, message);
}

std::string repr(PyObject* value) { return nb::repr(value).c_str(); }
std::string class_of(nb::handle value) { return nb::str(value.type().attr("__name__")).c_str(); }
bool is_list(nb::handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

int64_t integer(PyObject* value, const char* name) {
  const Py_ssize_t number = PyNumber_AsSsize_t(value, nullptr);  // clips one that is too large
  if (number != -1 || !PyErr_Occurred()) return number;
  PyErr_Clear();
  refuse_type(name + (" must be an integer, not " + repr(value)));
}

Seconds seconds(PyObject* value) {
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    refuse_type("timeout must be a number of seconds, not " + repr(value));
  }
  if (number > 0) return Seconds(number);
  throw Refusal(Refusal::Kind::value, "timeout must be more than 0 seconds, not " + repr(value));
}

Op operator_named(PyObject* value) {
  const auto found = std::ranges::find(kOpNames, text_of(value));
  if (found != kOpNames.end()) return Op(found - kOpNames.begin());
  std::string names;
  for (std::string_view name : kOpNames) names += std::string(name) + ", ";
  throw Refusal(Refusal::Kind::value, "op must be one of " + names + "not " + repr(value));
}

bool takes_containers(Kind kind) {
  return kind == Kind::all_reduce || kind == Kind::reduce || kind == Kind::broadcast;
}

enum class Form { array, list, either };

void check_form(nb::handle value, Form form, Kind kind) {
  if (form == Form::array && (is_list(value) || value.is_none())) {
    refuse_type("expected an array, not " + class_of(value));
  }
  if (form == Form::list && !is_list(value)) {
    refuse_type(std::string(kKindNames[size_t(kind)]) + " takes a list of arrays, not " +
                class_of(value));
  }
}

nb::object exception_for(const Fault& fault) {
  constexpr const char* kKinds[] = {"link", "mismatch", "closed", "timeout", "aborted", "ended"};
  auto listed = [](const std::optional<std::vector<int>>& ranks) -> nb::object {
    if (!ranks) return nb::none();
    nb::list list;
    for (int rank : *ranks) list.append(rank);
    return list;
  };
  return nb::handle(fault_type)(kKinds[size_t(fault.kind)], fault.what(),
                                fault.peer < 0 ? nb::none() : nb::cast(fault.peer), fault.queue,
                                fault.call, listed(fault.members), listed(fault.awaited));
}

[[noreturn]] void raise(nb::handle exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

// Runs the body of a method, and passes a Python exception on as CPython expects.
template <class Body>
PyObject* as_method(Body body) {
  try {
    return body().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

Kind kind_numbered(PyObject* number) { return Kind(PyLong_AsLong(number)); }

PyObject* run_method(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return as_method([&] {
    PythonCall call(kind_numbered(arguments[0]), self);
    try {
      call.read({arguments + 1, arguments + count});
      call.run();
    } catch (const std::exception&) {
      call.error = std::current_exception();
    }
    return call.outcome();
  });
}

PyObject* submit_method(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return as_method([&] {
    const nb::handle future = arguments[0];
    auto* call = new PythonCall(kind_numbered(arguments[1]), self);
    const nb::object owned = nb::cast(call, nb::rv_policy::take_ownership);
    try {
      call->read({arguments + 2, arguments + count});
      call->hold_storage();
      future.attr("_call") = owned;
      call->submit(future);
    } catch (const std::exception&) {
      raise(call->explain(std::current_exception()));
    }
    return nb::borrow(future);
  });
}

}  // namespace

PyMethodDef kCallMethods[] = {
    {"run", reinterpret_cast<PyCFunction>((void*)run_method), METH_FASTCALL, nullptr},
    {"submit", reinterpret_cast<PyCFunction>((void*)submit_method), METH_FASTCALL, nullptr},
    {}};

PythonCall::PythonCall(Kind what, nb::handle communicator)
    : Call(what),
      owner_(nb::borrow(communicator)),
      communicator_(*nb::inst_ptr<PythonCommunicator>(communicator)) {
  if (communicator_.engine->generation->origin.forked()) {
    raise(nb::handle(PyExc_RuntimeError)("a forked child cannot use its parent's group"));
  }
}

void PythonCall::read(std::span<PyObject* const> arguments) {
  Communicator& engine = *communicator_.engine;
  x_ = nb::borrow(arguments[kX]);
  out_ = nb::borrow(arguments[kOut]);
  try {
    if (log_calls.load(std::memory_order_relaxed)) site = calling_site();
    read_options(arguments);
    if (kind == Kind::control) {
      held_[0] = x_();  // checks the arguments, and returns the function that makes the call
      body = [this] {
        const WithGil gil;
        value_ = held_[0](signature.call, timeout.count());
      };
      return;
    }
    if (kind == Kind::empty) x_ = x_();  // checks the arguments, and returns the new array
    if (kind != Kind::sync) read_arrays();
  } catch (const Refusal&) {
    engine.skip(*this);
    throw;
  } catch (const nb::python_error& failure) {
    if (!failure.matches(PyExc_Exception)) throw;  // Ctrl-C ends the generation here too
    engine.skip(*this);
    refused_ = true;
    throw;
  }
  if (!engine.generation->connected()) communicator_.hooks.attr("request_peers")();
}

void PythonCall::read_options(std::span<PyObject* const> arguments) {
  if (is_message(kind)) {
    destination = source = -1;  // until they are known, a refusal concerns no peer
    tag = integer(arguments[kTag], "tag");
    if (kind == Kind::send || kind == Kind::sendrecv) {
      destination = integer(arguments[kDestination], "dst");
    }
    if (kind == Kind::recv || kind == Kind::sendrecv) source = integer(arguments[kSource], "src");
  } else {
    if (arguments.size() > kOp) op = operator_named(arguments[kOp]);
    if (has_root(kind)) root = integer(arguments[kRoot], "root");
    if (arguments.size() > kCompress && arguments[kCompress] != Py_None) {
      if (!(compress = text_of(arguments[kCompress]) == "bf16")) {
        throw Refusal(Refusal::Kind::value,
                      "compress must be None or 'bf16', not " + repr(arguments[kCompress]));
      }
    }
  }
  timeout = arguments[kTimeout] == Py_None ? communicator_.engine->generation->call_timeout
                                           : seconds(arguments[kTimeout]);
}

void PythonCall::read_arrays() {
  // As in MPI, an argument that only the root needs is ignored elsewhere.
  if (has_root(kind) && root != communicator_.engine->members.me) {
    if (kind == Kind::scatter) x_ = nb::tuple();
    if (kind != Kind::scatter) out_ = nb::none();
  }
  has_out = !out_.is_none() || kind == Kind::sendrecv;
  if (!takes_containers(kind)) {
    const bool gathers = kind == Kind::all_gather || kind == Kind::gather;
    const bool lists = kind == Kind::all_to_all || kind == Kind::scatter;
    check_form(x_,
               lists                          ? Form::list
               : kind == Kind::reduce_scatter ? Form::either
                                              : Form::array,
               kind);
    if (has_out) {
      check_form(out_,
                 kind == Kind::all_to_all ? Form::list
                 : gathers                ? Form::either
                                          : Form::array,
                 kind);
    }
    inputs_by_rank = is_list(x_);
    outputs_by_rank = is_list(out_);
  }
  if (add_views(x_, out_)) return;

  inputs.clear();
  outputs.clear();
  converted_ = communicator_.hooks.attr("convert")(
      x_, out_, takes_containers(kind), kOpNames[size_t(op)].data(), kind != Kind::broadcast);
  if (!add_views(converted_.attr("inputs"), converted_.attr("outputs"))) {
    throw std::logic_error("convert() returned something that is no numpy array");
  }
  structure = nb::cast<uint64_t>(converted_.attr("structure"));
  tensors = nb::cast<bool>(converted_.attr("tensors"));
  if (nb::object gpu = converted_.attr("device"); !gpu.is_none()) {
    device = (device_ = python_device(std::move(gpu))).get();
  }
}

bool PythonCall::add_views(nb::handle x, nb::handle out) {
  auto add = [this](nb::handle given, ArenaVector<View>& views, nb::object& held) {
    if (!is_list(given)) return add_view(given.ptr(), *this, views);
    held = nb::tuple(given);  // a copy, so that no other thread can take the arrays away
    const size_t count = PyTuple_Size(held.ptr());
    views.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      if (!add_view(PyTuple_GetItem(held.ptr(), i), *this, views)) return false;
    }
    return true;
  };
  return add(x, inputs, held_[0]) && (!has_out || add(out, outputs, held_[1]));
}

// Releasing the GIL and taking it back costs a good part of a small call's time, and milliseconds
// if another thread takes it in between. So a small call keeps the GIL until it has to wait.
void PythonCall::run() {
  size_t bytes = 0;
  for (const View& view : inputs) bytes += view.size;
  for (const View& view : outputs) bytes += view.size;
  holds_gil_ = true;
  if (bytes > kMostWithGil || device || kind == Kind::control) before_wait();
  std::exception_ptr failure;
  try {
    communicator_.engine->run(*this);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  if (!holds_gil_) PyEval_RestoreThread(thread_);
  error = std::move(failure);
}

void PythonCall::before_wait() {
  if (std::exchange(holds_gil_, false)) thread_ = PyEval_SaveThread();
}

// A tensor does not keep its memory alive if the program gives it other memory, as `model.to` does.
void PythonCall::hold_storage() {
  if (converted_.is_valid() || kind == Kind::control) return;  // numpy views hold theirs
  nb::list storages;
  auto hold = [&](nb::handle array) {
    if (is_torch_tensor(array.ptr())) storages.append(array.attr("untyped_storage")());
  };
  for (auto [given, list] : {std::pair(x_, held_[0]), std::pair(out_, held_[1])}) {
    for (nb::handle array : list.is_valid() ? list : nb::object(nb::make_tuple(given))) hold(array);
  }
  storages_ = std::move(storages);
}

void PythonCall::submit(nb::handle future) {
  if (!communicator_.completions->expect()) {
    communicator_.engine->submit(*this);  // the member has closed, so this fails at once
    future.attr("_settle")();
    return;
  }
  future_ = future.inc_ref().ptr();
  try {
    communicator_.engine->submit(*this);
  } catch (...) {
    future.dec_ref();
    communicator_.completions->push(nullptr);
    throw;
  }
}

void PythonCall::on_done() {
  if (future_) communicator_.completions->push(future_);
}

void PythonCall::note_awaited(bool waiting) {
  if (waiting) communicator_.engine->generation->note_caller();
  awaited = waiting;
}

void PythonCall::note_wanted() {
  if (wanted_since.load() == Clock::time_point()) wanted_since = coarse_now();
}

nb::object PythonCall::outcome() {
  if (error) raise(explain(error));
  if (kind == Kind::control) return value_;
  if (kind == Kind::recv_any) return nb::int_(sender);
  const bool elsewhere = root != communicator_.engine->members.me;
  if (kind == Kind::send || kind == Kind::sync) return nb::none();
  if ((kind == Kind::reduce || kind == Kind::gather) && elsewhere) return nb::none();
  if (!results.empty()) return new_arrays();
  if (converted_.is_valid()) return converted_.attr("result")();
  return has_out ? out_ : x_;
}

nb::object PythonCall::new_arrays() {
  const nb::handle hooks = communicator_.hooks;
  nb::list arrays;
  for (Result& result : results) {
    nb::object array =
        device ? converted_.attr("device").attr("results")[arrays.size()] : to_numpy(result, hooks);
    if (tensors && !device) array = hooks.attr("as_tensor")(array);
    if (kind != Kind::all_to_all) return array;
    arrays.append(array);
  }
  return arrays;
}

nb::object PythonCall::explain(std::exception_ptr failure) const {
  nb::object exception;
  try {
    std::rethrow_exception(failure);
  } catch (const Refusal& refusal) {
    const bool of_type = refusal.kind == Refusal::Kind::type;
    return nb::handle(of_type ? PyExc_TypeError : PyExc_ValueError)(refusal.what());
  } catch (const nb::python_error& raised) {
    exception = nb::borrow(raised.value());
    if (refused_) return exception;
  } catch (const Fault& fault) {
    exception = exception_for(communicator_.engine->generation->first_fault().value_or(fault));
  } catch (const std::bad_alloc&) {
    exception = nb::handle(PyExc_MemoryError)();
  } catch (const std::exception& other) {
    exception = nb::handle(PyExc_RuntimeError)(other.what());
  }
  return communicator_.hooks.attr("explain")(exception);
}

bool Completions::expect() {
  const std::lock_guard lock(mutex_);
  outstanding_ += !stopped_;
  return !stopped_;
}

void Completions::push(PyObject* future) {
  const std::lock_guard lock(mutex_);
  --outstanding_;
  if (future) finished_.push_back(future);
  changed_.notify_all();
}

PyObject* Completions::pop() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !finished_.empty() || (stopped_ && !outstanding_); });
  if (finished_.empty()) return nullptr;
  PyObject* future = finished_.front();
  finished_.pop_front();
  return future;
}

bool Completions::stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
  return !outstanding_;
}

}  // namespace gangline
