// gangline._native. Its stub, _native.pyi, says what each part is for.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "collective/collectives.hpp"
#include "member/heartbeat.hpp"
#include "python/arrays.hpp"
#include "transport/acceptor.hpp"

namespace gangline {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Enum, size_t N>
Enum named(const std::array<std::string_view, N>& names, std::string_view name) {
  if (auto found = find_name<Enum>(names, name)) return *found;
  throw nb::value_error(("unknown name: " + std::string(name)).c_str());
}

const Reducer& reducer_named(std::string_view dtype, std::string_view op) {
  return reducer_for(named<Dtype>(kDtypeNames, dtype), named<Op>(kOpNames, op));
}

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
  nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() < 0) throw nb::python_error();
}

void reduce(Communicator& lane, uint64_t number, const PlainReduction& call, bool blocking) {
  lane.run(number, call.signature, lane.generation.call_timeout, blocking, [&] {
    HostPayload payload(lane, call.pieces());
    all_reduce(lane, payload, *call.reducer);
  });
}

// A plain all-reduce on the lane's own thread. It keeps the arrays alive until that is over.
struct Posted {
  ~Posted() {
    nb::gil_scoped_release release;
    if (done.valid() && !origin.forked()) done.wait();
  }

  nb::object arrays;
  PlainReduction call;
  std::future<void> done;
  Origin origin;
};

// The threads that last as long as a connection to the coordinator.
struct Member {
  std::shared_ptr<Acceptor> acceptor;
  std::shared_ptr<Heartbeat> heartbeat;
  Seconds liveness;
};

void bind_fault(nb::module_& module) {
  PyObject* type = PyErr_NewException("gangline._native.Fault", nullptr, nullptr);
  module.attr("Fault") = nb::handle(type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* fault_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Fault& fault) {
          constexpr const char* kKinds[] = {"link", "mismatch", "timeout", "ended"};
          const auto args = nb::make_tuple(kKinds[size_t(fault.kind)], fault.what(),
                                           fault.peer < 0 ? nb::none() : nb::cast(fault.peer));
          PyErr_SetObject(static_cast<PyObject*>(fault_type), args.ptr());
        }
      },
      type);
}

void bind_calls(nb::class_<Communicator>& lane_type) {
  lane_type.def_ro("id", &Communicator::id)
      .def("take_number", &Communicator::take_number)
      .def("skip", &Communicator::skip)
      .def(
          "enter",
          [](Communicator& lane, uint64_t number, const Signature& signature, double timeout,
             bool blocking) { lane.enter(number, signature, Seconds(timeout), blocking); },
          WithoutGil())
      .def("leave", &Communicator::leave)
      .def("check", &Communicator::check)
      .def("set_waiting_for_device", &Communicator::set_waiting_for_device)
      .def("last_call",
           [](Communicator& lane) {
             const Signature signature = lane.position().signature;
             return std::pair(signature.call, signature.describe());
           })
      .def(
          "reduce_plainly",
          [](Communicator& lane, nb::handle arrays, nb::handle op) {
            PlainReduction call;
            if (!lane.generation.connected() || !call.read(arrays, op)) return false;
            const uint64_t number = lane.take_number();
            nb::gil_scoped_release release;
            reduce(lane, number, call, true);
            return true;
          },
          nb::arg().none(), nb::arg().none())
      .def(
          "post_plainly",
          [](Communicator& lane, nb::handle arrays, nb::handle op) -> Posted* {
            auto posted = std::make_unique<Posted>();
            if (!lane.generation.connected() || !posted->call.read(arrays, op)) return nullptr;
            posted->arrays = nb::borrow(arrays);
            std::packaged_task<void()> job(
                [&lane, number = lane.take_number(), &call = posted->call] {
                  reduce(lane, number, call, false);
                });
            posted->done = job.get_future();
            lane.post(std::move(job));
            return posted.release();
          },
          nb::arg().none(), nb::arg().none(), nb::rv_policy::take_ownership);
}

void bind_collectives(nb::class_<Communicator>& lane_type) {
  lane_type.def("agree", agree, WithoutGil())
      .def("all_reduce",
           [](Communicator& lane, nb::handle data, std::string_view dtype, std::string_view op,
              bool compress) {
             const PythonPayload payload(lane, data);
             const Reducer& reducer = reducer_named(dtype, op);
             nb::gil_scoped_release release;
             all_reduce(lane, *payload.get(), reducer, compress);
           })
      .def("broadcast",
           [](Communicator& lane, nb::handle data, int root) {
             const PythonPayload payload(lane, data);
             nb::gil_scoped_release release;
             broadcast(lane, *payload.get(), root);
           })
      .def("reduce_scatter",
           [](Communicator& lane, nb::list parts, nb::handle result, std::string_view dtype,
              std::string_view op) {
             std::vector<PythonPayload> owners;
             std::vector<Payload*> inputs;
             for (nb::handle part : parts) inputs.push_back(owners.emplace_back(lane, part).get());
             const PythonPayload output(lane, result);
             const Reducer& reducer = reducer_named(dtype, op);
             nb::gil_scoped_release release;
             reduce_scatter(lane, inputs, *output.get(), reducer);
           })
      .def(
          "send_and_receive",
          [](Communicator& lane, nb::handle out, int to, nb::handle in, int from) {
            const PythonPayload outgoing(lane, out), incoming(lane, in);
            nb::gil_scoped_release release;
            send_and_receive(lane, outgoing.get(), to, incoming.get(), from);
          },
          nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg());
}

void bind_generation(nb::module_& module) {
  using Row = std::tuple<std::string, int, std::string, int, int>;
  nb::class_<Generation>(module, "Generation")
      .def_static(
          "alone",
          [] { return make_unforkable<Generation>(Identity{}, Seconds(1), Seconds::max()); })
      .def_prop_ro("connected", &Generation::connected)
      .def("connect",
           [](Generation& generation, const std::vector<Row>& rows, int sharers) {
             std::vector<Peer> peers;
             for (const auto& [address, port, socket, host, machine] : rows) {
               peers.push_back({address, port, socket, host, machine});
             }
             generation.connect(std::move(peers), sharers);
           })
      .def("lane", &Generation::lane, nb::rv_policy::reference_internal)
      .def("finished",
           [](Generation& generation) {
             nb::dict finished;
             for (const Position& at : generation.positions())
               finished[nb::int_(at.lane)] = at.finished;
             return finished;
           })
      .def("end", &Generation::end)
      .def("close", &Generation::close, WithoutGil());
}

void bind_member(nb::module_& module) {
  nb::class_<Member>(module, "Member")
      .def("__init__",
           [](Member* self, const std::vector<int>& listeners, int heartbeat, int control,
              double liveness, double timeout) {
             std::vector<Fd> fds;
             for (int fd : listeners) fds.push_back(duplicate(fd));
             keep_from_children(control);
             new (self) Member{make_unforkable<Acceptor>(std::move(fds), Seconds(timeout)),
                               make_unforkable<Heartbeat>(duplicate(heartbeat), duplicate(control),
                                                          Seconds(liveness), Seconds(timeout)),
                               Seconds(liveness)};
           })
      .def("begin",
           [](Member& member, uint64_t id, nb::bytes secret, int rank, double beat,
              double call_timeout) {
             Identity identity{id, {}, rank};
             if (secret.size() != sizeof(Secret)) throw nb::value_error("a secret has 16 bytes");
             std::memcpy(identity.secret.data(), secret.data(), sizeof(Secret));
             auto generation =
                 make_unforkable<Generation>(identity, member.liveness, Seconds(call_timeout));
             member.acceptor->admit(identity, std::bind_front(&Generation::deliver, generation));
             member.heartbeat->follow(generation, Seconds(beat));
             return generation;
           })
      .def("forget",
           [](Member& member) {
             member.acceptor->expect();
             member.heartbeat->follow(nullptr, member.liveness / 4);
           })
      .def_prop_ro("unanswered", [](Member& member) { return member.heartbeat->unanswered(); })
      .def("close", [](Member& member) { member.acceptor = nullptr, member.heartbeat = nullptr; });
}

}  // namespace

NB_MODULE(_native, module) {
  import_numpy();
  nb::set_leak_warnings(false);  // a program may exit with a group still referenced
  Waiter::interrupt = run_signal_handlers;

  module.attr("CHUNK") = kChunk;
  module.attr("DTYPES") = std::vector(kDtypeNames.begin(), kDtypeNames.end());
  module.attr("OPS") = std::vector(kOpNames.begin(), kOpNames.end());
  module.def("supports", [](std::string_view dtype, std::string_view op) {
    return bool(reducer_named(dtype, op));
  });

  using Arrays = std::vector<std::pair<std::string_view, std::vector<int64_t>>>;
  nb::class_<Signature>(module, "Signature")
      .def(nb::init<>())
      .def(
          "__init__",
          [](Signature* self, std::string_view kind, const Arrays& arrays, std::string_view op,
             int root, bool compress) {
            new (self)
                Signature(named<Kind>(kKindNames, kind), named<Op>(kOpNames, op), root, compress);
            for (const auto& [dtype, shape] : arrays)
              self->add_array(named<Dtype>(kDtypeNames, dtype), shape);
          },
          "kind"_a, "arrays"_a, "op"_a = "sum", "root"_a = 0, "compress"_a = false);
  nb::class_<Posted>(module, "Posted")
      .def("wait", [](Posted& posted) { posted.done.get(); }, WithoutGil());

  nb::class_<Communicator> lane_type(module, "Communicator");
  bind_fault(module);
  bind_calls(lane_type);
  bind_collectives(lane_type);
  bind_generation(module);
  bind_member(module);
}

}  // namespace gangline
