// The module gangline._native. Its stub, _native.pyi, says what each part is for.
#include <fcntl.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "collective/payload.hpp"
#include "collective/table.hpp"
#include "collective/windows.hpp"
#include "member/heartbeat.hpp"
#include "python/arrays.hpp"
#include "python/calls.hpp"
#include "transport/tls.hpp"

namespace gangline {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// A forked child has none of its parent's threads and may find their locks held, so it must not
// run these objects' destructors.
template <class T, class... Args>
std::shared_ptr<T> make_unforkable(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [origin = Origin()](T* object) {
            if (!origin.forked()) delete object;
          }};
}

Fd duplicate(int fd) { return Fd(checked(fcntl(fd, F_DUPFD_CLOEXEC, 0), "dup")); }

// Python runs signal handlers only on the main thread.
void run_signal_handlers() {
  if (syscall(SYS_gettid) != getpid()) return;
  const WithGil gil;
  if (PyErr_CheckSignals() < 0) throw nb::python_error();
}

// A member's end of its connections: the threads that last as long as it is connected to the
// coordinator.
struct Endpoint {
  std::shared_ptr<Acceptor> acceptor;
  std::shared_ptr<Heartbeat> heartbeat;
  Seconds liveness;
  bool encrypted;
};

// How far this member got in each queue, for its `Leave` message.
nb::tuple progress(Generation& generation) {
  nb::dict finished, flows;
  for (const auto& positions : {generation.closed_positions(), generation.positions()}) {
    for (const Position& position : positions) {
      const nb::int_ id(position.queue);
      if (!position.messages) finished[id] = position.finished;
      if (!position.messages || position.flows.empty()) continue;
      nb::list links;
      for (const Flow& flow : position.flows) {
        links.append(nb::make_tuple(flow.peer, flow.sent, flow.received));
      }
      flows[id] = links;
    }
  }
  return nb::make_tuple(finished, flows);
}

nb::list recent_calls(Generation& generation) {
  nb::list calls;
  for (const CallRecord& record : generation.recent_calls()) {
    const uint64_t number = is_message(record.signature.kind) ? 0 : record.signature.call;
    calls.append(nb::make_tuple(record.queue, number, record.describe(),
                                record.site ? *record.site : std::string()));
  }
  return calls;
}

void bind_generation(nb::module_& module) {
  using Row = std::tuple<std::string, int, std::string, int, int>;
  nb::class_<Generation>(module, "Generation")
      .def_static("alone",
                  [](double call_timeout) {
                    return make_unforkable<Generation>(Identity{}, Seconds(1),
                                                       Seconds(call_timeout));
                  })
      .def_prop_ro("connected", &Generation::connected)
      .def("connect",
           [](Generation& generation, const std::vector<Row>& rows, int sharers, int streams) {
             std::vector<Peer> peers;
             for (const auto& [address, port, socket, host, machine] : rows) {
               peers.push_back({address, port, socket, host, machine});
             }
             generation.connect(std::move(peers), sharers, streams);
           })
      .def("throttle", &Generation::throttle)
      .def("progress", progress)
      .def("recent_calls", recent_calls)
      .def("end", &Generation::end)
      .def("close", &Generation::close, WithoutGil());
}

void bind_calls(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_methods, kCallMethods}, {}};
  nb::class_<PythonCommunicator>(module, "Communicator", nb::type_slots(slots))
      .def("__init__",
           [](PythonCommunicator* self, Generation& generation, uint64_t id, std::vector<int> ranks,
              std::shared_ptr<Completions> completions, nb::object hooks) {
             new (self) PythonCommunicator{
                 make_unforkable<Communicator>(generation.shared_from_this(), id, std::move(ranks)),
                 std::move(completions), std::move(hooks)};
           })
      .def("close", [](PythonCommunicator& communicator) {
        if (!communicator.engine->generation->origin.forked()) communicator.engine->close();
      });
  nb::class_<PythonCall>(module, "PendingCall")
      .def("outcome", &PythonCall::outcome)
      .def("note_awaited", &PythonCall::note_awaited)
      .def("note_wanted", &PythonCall::note_wanted);
  nb::class_<Completions>(module, "Completions")
      .def_static("make", make_unforkable<Completions>)
      .def("pop",
           [](Completions& completions) {
             PyThreadState* thread = PyEval_SaveThread();
             PyObject* future = completions.pop();
             PyEval_RestoreThread(thread);
             return future ? nb::steal(future) : nb::none();
           })
      .def("stop", &Completions::stop);
}

void bind_endpoint(nb::module_& module) {
  using Status = Heartbeat::Status;
  nb::class_<Status>(module, "HeartbeatStatus")
      .def_ro("connected", &Status::connected)
      .def_ro("trace_pending", &Status::trace_pending)
      .def_prop_ro("silence", [](const Status& status) { return status.silence.count(); })
      .def_prop_ro("trouble", [](const Status& status) {
        return nb::bytes(status.trouble.data(), status.trouble.size());
      });
  nb::class_<Endpoint>(module, "Endpoint")
      .def("__init__",
           [](Endpoint* self, const std::vector<int>& listeners, int control, std::string address,
              int port, std::string request, nb::bytes certificate, std::string name,
              double liveness, double timeout) {
             const bool encrypted = certificate.size() > 0;
             if (encrypted) Tls::require();
             std::vector<Fd> fds;
             for (int fd : listeners) fds.push_back(duplicate(fd));
             keep_from_children(control);
             Route route{address, port, request, {certificate.c_str(), certificate.size()}, name};
             new (self) Endpoint{
                 make_unforkable<Acceptor>(std::move(fds), Seconds(liveness), Seconds(timeout)),
                 make_unforkable<Heartbeat>(std::move(route), Seconds(liveness)), Seconds(liveness),
                 encrypted};
           })
      .def("begin",
           [](Endpoint& endpoint, uint64_t id, nb::bytes secret, int rank, double beat,
              double call_timeout, double trace) {
             Identity identity{id, {}, rank, endpoint.encrypted};
             if (secret.size() != sizeof(Secret)) throw nb::value_error("a secret has 16 bytes");
             std::memcpy(identity.secret.data(), secret.data(), sizeof(Secret));
             auto generation = make_unforkable<Generation>(identity, endpoint.liveness,
                                                           Seconds(call_timeout), Seconds(trace));
             endpoint.acceptor->admit(identity, generation);
             endpoint.heartbeat->follow(generation, Seconds(beat));
             return generation;
           })
      .def("forget",
           [](Endpoint& endpoint) {
             endpoint.acceptor->expect();
             endpoint.heartbeat->follow(nullptr, endpoint.liveness / 4);
           })
      .def("flush_trace", [](Endpoint& endpoint) { endpoint.heartbeat->flush_trace(); })
      .def("give_up", [](Endpoint& endpoint) { endpoint.heartbeat->give_up(); })
      .def_prop_ro("heartbeat", [](Endpoint& endpoint) { return endpoint.heartbeat->status(); })
      .def("close",
           [](Endpoint& endpoint) { endpoint.acceptor = nullptr, endpoint.heartbeat = nullptr; });
}

void force_algorithm(const std::string& name) {
  const auto found = std::ranges::find(kAlgorithmNames, name);
  if (found == kAlgorithmNames.end() && !name.empty()) throw nb::value_error("no such algorithm");
  forced_algorithm = name.empty() ? kNotForced : Algorithm(found - kAlgorithmNames.begin());
}

template <size_t N>
nb::list names(const std::array<std::string_view, N>& all) {
  nb::list list;
  for (std::string_view name : all) list.append(nb::str(name.data(), name.size()));
  return list;
}

}  // namespace

NB_MODULE(_native, module) {
  import_numpy();
  nb::set_leak_warnings(false);  // a program may exit with a group still referenced
  Waiter::interrupt = run_signal_handlers;
  fault_type = PyErr_NewException("gangline._native.Fault", nullptr, nullptr);

  module.attr("Fault") = nb::handle(fault_type);
  module.attr("CHUNK") = kChunk;
  module.attr("WINDOW") = kWindow;
  module.attr("WINDOW_HANDLE") = kWindowHandle;
  module.attr("MERGE_SOURCE") =
#include "merge_source.inc"
      ;
  module.attr("DTYPES") = names(kDtypeNames);
  module.attr("ALGORITHMS") = names(kAlgorithmNames);
  module.attr("MOST_STREAMS") = kMostStreams;
  module.def("force_algorithm", force_algorithm);
  module.def("use_windows_from", [](size_t size) { return least_for_windows.exchange(size); });
  module.def("log_calls", [](bool on) { log_calls = on; });
  module.def("shared_bytes", shared_bytes);
  for (size_t kind = 0; kind < kKindNames.size(); ++kind) {
    module.attr(names(kKindNames)[kind].attr("upper")()) = kind;
  }
  bind_generation(module);
  bind_calls(module);
  bind_endpoint(module);
}

}  // namespace gangline
