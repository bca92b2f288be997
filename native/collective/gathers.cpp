// all_gather, gather, scatter and all_to_all: the collectives in which a member does not know how
// much the others will send it.
//
// Each array is announced by a *preface*, which gives its length. A small array is *eager*: it goes
// in the same write as its signature and preface, so the whole call takes one trip. A large one
// follows in a later round, in which each member sends to one peer and receives from one.
#include "collective/algorithms.hpp"
#include "collective/schedule.hpp"
#include "collective/table.hpp"
#include "collective/transfer.hpp"

namespace gangline {
namespace {

using std::to_string;

class Exchange {
 public:
  Exchange(Context& context, Call& call)
      : context_(context),
        call_(call),
        peers_(context.size, &call.arena),
        // Eager arrays are copied behind their prefaces, so the limit shrinks in a large group.
        most_eager_(std::min<size_t>(16 * KiB, MiB / context.size)) {}

  // Starts sending `array` to `rank`, or to every other member.
  void send(int rank, const View& array, Bytes preface) {
    start(rank, array, pack(array, preface));
  }
  void send_to_all(const View& array, Bytes preface) {
    const Bytes packed = pack(array, preface);
    for (int step = 1; step < context_.size; ++step) start(context_.after(step), array, packed);
  }

  // Starts sending a bare signature.
  void signal(int rank) { peers_[rank].outgoing = {context_.channel(rank), {}}; }

  // Waits for the signature of `rank` and its next bytes, while the sends go on.
  void read(int rank, Buffer into) {
    Incoming incoming{context_.channel(rank), into};
    context_.drive([&] { return pump_sends(), incoming.pump(); });
  }

  // Says where the array of `rank` goes. An eager one is received at once.
  void receive(int rank, Piece target) {
    if (target.size > most_eager_) return void(peers_[rank].large_in = target);
    ArrayPayload payload(context_.scratch(), call_.device, target);
    read(rank, payload.open(0));
    payload.close(0);
  }

  // Copies this member's own array, which never touches a link.
  void keep(const View& array, Piece target) {
    pump_sends();
    copy(context_.scratch(), call_.device, reading(array), target);
  }

  void finish() {
    if (!pump_sends()) context_.drive([&] { return pump_sends(); });
    for (int distance = 1; distance < context_.size; ++distance) {
      const int to = context_.after(distance), from = context_.after(-distance);
      std::optional<ArrayPayload> out, in;
      if (peers_[to].large_out) {
        out.emplace(context_.scratch(), call_.device, reading(*peers_[to].large_out));
      }
      if (peers_[from].large_in.target) {
        in.emplace(context_.scratch(), call_.device, peers_[from].large_in);
      }
      if (out || in) {
        send_and_receive(context_, out ? &*out : nullptr, to, in ? &*in : nullptr, from);
      }
    }
  }

 private:
  struct Peer {
    Outgoing outgoing{};  // the preface and an eager array; it has no channel when it is over
    const View* large_out = nullptr;
    Piece large_in{};
  };

  Bytes pack(const View& array, Bytes preface) {
    const size_t size = preface.size() + (array.size <= most_eager_ ? array.size : 0);
    auto* packed = static_cast<std::byte*>(call_.arena.allocate(size));
    std::byte* data = std::ranges::copy(preface, packed).out;
    if (size > preface.size()) {
      ArrayPayload(context_.scratch(), call_.device, reading(array)).copy_to(data);
    }
    return {packed, size};
  }

  void start(int rank, const View& array, Bytes packed) {
    peers_[rank].outgoing = {context_.channel(rank), packed};
    if (array.size > most_eager_) peers_[rank].large_out = &array;
  }

  bool pump_sends() {
    bool over = true;
    for (Peer& peer : peers_) {
      if (peer.outgoing.channel && peer.outgoing.pump()) peer.outgoing.channel = nullptr;
      over &= !peer.outgoing.channel;
    }
    return over;
  }

  Context& context_;
  Call& call_;
  ArenaVector<Peer> peers_;
  const size_t most_eager_;
};

// An `out` that does not fit what the others send comes to light only in the call.
[[noreturn]] void misfit(const Context& context, const Call& call, const View& out,
                         const std::string& but) {
  throw Fault(Fault::Kind::mismatch, "rank " + to_string(context.rank) + " gave " + out.describe() +
                                         " as out for " + call.describe() + ", but " + but);
}

// Where the rows of each rank go: into an array of their own, or else into their part of one array.
ArenaVector<Piece> place(const Context& context, Call& call, std::span<const int64_t> rows,
                         bool apart) {
  const View& model = call.inputs[0];
  ArenaVector<Piece> targets(&call.arena);
  targets.reserve(context.size);
  if (apart) {
    for (int rank = 0; rank < context.size; ++rank) {
      const View& out = call.has_out ? call.outputs[rank] : allocate_rows(call, model, rows[rank]);
      if (out.rows() != rows[rank]) {
        misfit(context, call, out,
               "the array of rank " + to_string(rank) + " has length " + to_string(rows[rank]));
      }
      targets.push_back(writing(out));
    }
    return targets;
  }
  int64_t total = 0;
  for (int64_t length : rows) total += length;
  const View& out = call.has_out ? call.outputs[0] : allocate_rows(call, model, total);
  if (out.rows() != total) {
    misfit(context, call, out, "the members' lengths add up to " + to_string(total));
  }
  for (size_t offset = 0, row = model.row_size(); int64_t length : rows) {
    targets.push_back({nullptr, &out, offset, length * row});
    offset += length * row;
  }
  if (model.size && model.contiguous && out.contiguous && model.data >= out.data &&
      model.data < out.data + out.size && model.data != out.data + targets[context.rank].offset) {
    misfit(context, call, out, "its input is a part of out that belongs to another rank");
  }
  return targets;
}

// Reads the preface of every other member, and then says where each one's array goes.
void receive_from_all(Context& context, Call& call, Exchange& exchange, const View& own,
                      bool apart) {
  ArenaVector<int64_t> rows(context.size, own.rows(), &call.arena);
  for (int step = 1; step < context.size; ++step) {
    exchange.read(context.after(-step), buffer_of(rows[context.after(-step)]));
  }
  const auto targets = place(context, call, rows, apart);
  for (int step = 1; step < context.size; ++step) {
    exchange.receive(context.after(-step), targets[context.after(-step)]);
  }
  exchange.keep(own, targets[context.rank]);
}

// The second half of the all-reduce's ring. It needs only two links for each member, and members of
// one host that have adjacent ranks send each array off the host only once.
void all_gather_round_ring(Context& context, Call& call) {
  ArenaVector<int64_t> rows(context.size, 0, &call.arena);
  rows[context.rank] = call.inputs[0].rows();
  const View lengths(call.arena, rows.data(), Dtype::i64, std::array{int64_t{context.size}});
  ArrayPayload payload(context.scratch(), nullptr, Piece{&lengths, &lengths, 0, lengths.size});
  all_reduce(context, payload, reducer_for(Dtype::i64, Op::sum));

  const auto targets = place(context, call, rows, call.outputs_by_rank);
  copy(context.scratch(), call.device, reading(call.inputs[0]), targets[context.rank]);
  for (int step = 0; step < context.size - 1; ++step) {
    const Piece have = targets[context.after(-step)];
    ArrayPayload out(context.scratch(), call.device,
                     {have.target, nullptr, have.offset, have.size});
    ArrayPayload in(context.scratch(), call.device, targets[context.after(-step - 1)]);
    send_and_receive(context, &out, context.after(1), &in, context.after(-1));
  }
}

// The preface of a scatter, whose other members know nothing of the root's arrays. Only the first
// `axes` numbers of the shape are sent.
struct Description {
  Dtype dtype;
  uint8_t tensor, axes;
  uint8_t padding[5];
  std::array<int64_t, kMostAxes> shape;

  static constexpr size_t kFixed = 8;
};

const View& scattered_array(const Context& context, Call& call, Dtype dtype,
                            std::span<const int64_t> shape) {
  if (!call.has_out) return allocate(call, dtype, shape);
  const View& out = call.outputs[0];
  if (out.dtype != dtype || !std::ranges::equal(out.shape, shape)) {
    misfit(context, call, out, "the root sent " + describe_array(dtype, shape));
  }
  return out;
}

}  // namespace

void all_gather(Context& context, Call& call) {
  if (choose(Kind::all_gather, context.layout(), context.size, 0) == Algorithm::ring) {
    return all_gather_round_ring(context, call);
  }
  Exchange exchange(context, call);
  exchange.send_to_all(call.inputs[0], bytes_of(call.inputs[0].rows()));
  receive_from_all(context, call, exchange, call.inputs[0], call.outputs_by_rank);
  exchange.finish();
}

void all_to_all(Context& context, Call& call) {
  Exchange exchange(context, call);
  for (int step = 1; step < context.size; ++step) {
    const View& array = call.inputs[context.after(step)];
    exchange.send(context.after(step), array, bytes_of(array.rows()));
  }
  receive_from_all(context, call, exchange, call.inputs[context.rank], true);
  exchange.finish();
}

// The other members of a gather or a scatter hear only from the root, so it speaks only once it has
// heard from them all. With two members there is nobody else to vouch for, and it speaks at once.

void gather(Context& context, Call& call) {
  Exchange exchange(context, call);
  if (context.rank != call.root) {
    exchange.send(call.root, call.inputs[0], bytes_of(call.inputs[0].rows()));
    exchange.read(call.root, {});
    return exchange.finish();
  }
  if (context.size == 2) exchange.signal(context.after(1));
  receive_from_all(context, call, exchange, call.inputs[0], call.outputs_by_rank);
  for (int step = 1; step < context.size; ++step) exchange.signal(context.after(step));
  exchange.finish();
}

void scatter(Context& context, Call& call) {
  Exchange exchange(context, call);
  Description sent;
  if (context.rank != call.root) {
    exchange.signal(call.root);
    exchange.read(call.root, buffer_of(sent).first(Description::kFixed));
    if (size_t(sent.dtype) >= kDtypeNames.size() || sent.axes > kMostAxes) {
      throw Fault(Fault::Kind::mismatch, "the root of a scatter described an impossible array");
    }
    const std::span shape(sent.shape.data(), sent.axes);
    exchange.read(call.root, std::as_writable_bytes(shape));
    call.tensors = sent.tensor;
    exchange.receive(call.root, writing(scattered_array(context, call, sent.dtype, shape)));
    return exchange.finish();
  }
  auto hear_from_all = [&] {
    for (int step = 1; step < context.size; ++step) exchange.read(context.after(step), {});
  };
  if (context.size > 2) hear_from_all();
  std::ranges::fill(sent.padding, 0);
  sent.tensor = call.tensors;
  for (int step = 1; step < context.size; ++step) {
    const View& array = call.inputs[context.after(step)];
    sent.dtype = array.dtype;
    sent.axes = array.shape.size();
    std::ranges::copy(array.shape, sent.shape.begin());
    exchange.send(context.after(step), array,
                  bytes_of(sent).first(Description::kFixed + array.shape.size_bytes()));
  }
  const View& own = call.inputs[context.rank];
  exchange.keep(own, writing(scattered_array(context, call, own.dtype, own.shape)));
  if (context.size == 2) hear_from_all();
  exchange.finish();
}

}  // namespace gangline
