// All-reduce.
//
// On several hosts with several members each, the array is cut into a part for each rail (see
// layout.hpp), and goes through three phases. A host's members merge each part onto their member
// of its rail. Each rail all-reduces its part between the hosts. Then each host's members hand the
// parts round. So a host's link carries what it would for one member, and its members share the
// work. A small array is not worth cutting, and goes through the leaders.
#include "collective/algorithms.hpp"
#include "collective/transfer.hpp"

namespace gangline {
namespace {

constexpr size_t kMostUncompressed = 64 * KiB;  // for so little, rounding would gain no time

// A float32 payload as bfloat16.
class Compressed final : public Payload {
 public:
  Compressed(ScratchPool& scratch, Payload& wide, const Reducer& reducer, int members)
      : Payload(wide.size / 2, wide.chunk_size / 2),
        scratch_(scratch),
        wide_(wide),
        reducer_(reducer),
        members_(members) {}

  Buffer open(size_t chunk) override {
    const Chunk opened = wide_.open_apart(chunk);
    targets_[chunk % 2] = opened.target;
    const Buffer narrow = (narrowed_[chunk % 2] = scratch_.take(size_of(chunk))).buffer();
    narrow_to_bf16(narrow.data(), opened.source.data(), narrow.size() / 2);
    return narrow;
  }

  void close(size_t chunk) override {
    const Buffer target = targets_[chunk % 2];
    widen_from_bf16(target.data(), narrowed_[chunk % 2].buffer().data(), target.size() / 4);
    narrowed_[chunk % 2] = {};
    reducer_.finish(target, members_);
    wide_.close(chunk);
  }

 private:
  ScratchPool& scratch_;
  Payload& wide_;
  const Reducer& reducer_;
  const int members_;
  std::array<Buffer, 2> targets_;
  std::array<ScratchPool::Lease, 2> narrowed_;
};

void reduce_on_rail(Context& context, Payload& payload, const Reducer& reducer,
                    const Reducer* compressed) {
  const Layout& layout = context.layout();
  const Team& team = layout.rail;
  if (compressed) {
    Compressed narrow(context.scratch(), payload, reducer, team.total);
    return reduce_on_rail(context, narrow, *compressed, nullptr);
  }
  const Algorithm algorithm = choose(Task::all_reduce, layout, team.size(), payload.size);
  if (team.size() > 1 && payload.size >= team.size() * reducer.item_size) {
    if (algorithm == Algorithm::ring) {
      return reduce_round_ring(context, team, payload, reducer, segment_size(layout));
    }
    if (algorithm == Algorithm::double_tree) {
      return reduce_by_double_tree(context, team, payload, reducer);
    }
  }
  for (size_t chunk = 0; chunk < payload.chunks(); ++chunk) {
    const Buffer data = payload.open(chunk);
    if (team.size() > 1) {
      (algorithm == Algorithm::direct ? reduce_directly : reduce_by_doubling)(context, team, data,
                                                                              reducer);
    }
    payload.close(chunk);
  }
}

// The array is a single chunk.
void reduce_through_leaders(Context& context, Operand operand, const Reducer& reducer,
                            const Reducer* compressed) {
  const Team& local = context.layout().local;
  ArrayPayload payload = operand.payload();
  const Buffer data = payload.open(0);
  if (local.me > 0) {
    complete(context, Outgoing{context.channel(local.ranks[0]), data});
    complete(context, Incoming{context.channel(local.ranks[0]), data});
    return payload.close(0);
  }
  std::vector<Outgoing> sends;
  for (int merged = 1; merged < local.size(); ++merged) {
    sends.push_back({context.channel(local.ranks[merged]), data});
  }
  for (int merged = 1; merged < local.size(); ++merged) {
    Absorbing transfer{sends[merged - 1].channel, data.size(), reducer.item_size};
    context.drive([&] {
      return transfer.pump([&](Bytes arrived, size_t offset) {
        reducer.merge(&data[offset], &data[offset], arrived.data(), arrived.size(), {merged, 1});
      });
    });
  }
  ArrayPayload merged = operand.over(data).payload();
  reduce_on_rail(context, merged, reducer, compressed);
  context.drive([&] { return pump_all(sends); });
  payload.close(0);
}

void reduce_on_rails(Context& context, Operand operand, int rails, const Reducer& reducer,
                     const Reducer* compressed) {
  const Team& local = context.layout().local;
  std::vector<Operand> parts(local.size(), operand.slice(0, 0)), inputs;
  for (int rail = 0; rail < rails; ++rail)
    parts[rail] = operand.part(rail, rails, reducer.item_size);
  for (const Operand& part : parts) inputs.push_back(part.inputs());
  const Operand own = parts[local.me];
  if (local.size() > 1) merge_directly(context, local, inputs, own.outputs(), reducer, false);
  if (local.me < rails) {
    ArrayPayload payload = (local.size() > 1 ? own.results_in_place() : own).payload();
    reduce_on_rail(context, payload, reducer, compressed);
  }
  spread(context, local, parts);
}

}  // namespace

// In shared memory a segment should stay in cache. Over loopback it should too, but more members
// take turns on the cores, and longer turns are cheaper. Between machines a segment is all that a
// link has in flight, so it is as large as a chunk allows. The table uses the ring there only for
// so few hosts that this is plenty.
size_t segment_size(const Layout& layout) {
  return layout.one_host || (layout.one_machine && layout.rail.size() == 2) ? 512 * KiB : kChunk;
}

void all_reduce(Context& context, Operand operand, const Reducer& reducer,
                const Reducer* compressed) {
  if (compressed && (context.layout().one_host || operand.size() <= kMostUncompressed)) {
    compressed = nullptr;
  }
  if (!context.layout().hierarchical()) {
    ArrayPayload payload = operand.payload();
    reduce_on_rail(context, payload, reducer, compressed);
  } else if (const int rails = rails_for(context.layout(), operand.size())) {
    reduce_on_rails(context, operand, rails, reducer, compressed);
  } else {
    reduce_through_leaders(context, operand, reducer, compressed);
  }
}

void agree(Context& context) {
  all_reduce(context, context.operand(), reducer_for(Dtype::u8, Op::sum));
}

}  // namespace gangline
