// All-reduce. On several hosts, each host's first member is its leader: it merges the host's
// arrays, runs the algorithm with the other leaders, and hands the result back.
#include <array>

#include "collective/algorithms.hpp"
#include "collective/table.hpp"
#include "collective/transfer.hpp"

namespace gangline {
namespace {

// A leader's payload. Opening a chunk merges the followers' values into it, and closing it sends
// the result to them.
class LeaderPayload final : public Payload {
 public:
  LeaderPayload(Context& context, Payload& own, const Reducer& reducer)
      : Payload(own.size), context_(context), own_(own), reducer_(reducer) {}

  Buffer open(size_t chunk) override {
    const Buffer data = chunks_[chunk % 2] = own_.open(chunk);
    int merged = 1;
    for (int rank : context_.layout().followers) {
      Absorbing transfer{context_.channel(rank), data.size(), reducer_.item_size};
      context_.drive([&] {
        return transfer.pump([&](Bytes arrived, size_t offset) {
          reducer_.merge(&data[offset], &data[offset], arrived.data(), arrived.size(), {merged, 1});
        });
      });
      ++merged;
    }
    return data;
  }

  void close(size_t chunk) override {
    std::vector<Outgoing> sends;
    for (int rank : context_.layout().followers)
      sends.push_back({context_.channel(rank), chunks_[chunk % 2]});
    context_.drive([&] { return pump_all(sends); });
    own_.close(chunk);
  }

 private:
  Context& context_;
  Payload& own_;
  const Reducer& reducer_;
  std::array<Buffer, 2> chunks_;
};

// In shared memory a segment should stay in cache. Over loopback it should too, but more members
// take turns on the cores, and longer turns are cheaper. Between machines a segment is all that a
// link has in flight, so it is as large as a chunk allows.
size_t segment_size(const Layout& layout) {
  if (layout.one_host) return 128 * KiB;
  return layout.one_machine && layout.team.size() == 2 ? 512 * KiB : kChunk;
}

void reduce_in_team(Context& context, Payload& payload, const Reducer& reducer, bool compress) {
  const Layout& layout = context.layout();
  const Team& team = layout.team;
  const Algorithm algorithm = choose(Kind::all_reduce, layout, team.size(), payload.size);
  if (algorithm == Algorithm::ring && team.size() > 1 &&
      payload.size > team.size() * reducer.item_size) {
    return reduce_round_ring(context, team, payload, reducer, segment_size(layout),
                             compress && !layout.one_host);
  }
  for (size_t chunk = 0; chunk < payload.chunks(); ++chunk) {
    const Buffer data = payload.open(chunk);
    if (algorithm == Algorithm::direct) {
      reduce_directly(context, team, data, reducer);
    } else if (team.size() > 1) {
      reduce_by_doubling(context, team, data, reducer);
    }
    payload.close(chunk);
  }
}

}  // namespace

void all_reduce(Context& context, Payload& payload, const Reducer& reducer, bool compress) {
  const Layout& layout = context.layout();
  if (layout.leader != context.rank) {
    send_and_receive(context, &payload, layout.leader, &payload, layout.leader);
  } else if (layout.followers.empty()) {
    reduce_in_team(context, payload, reducer, compress);
  } else {
    LeaderPayload merged(context, payload, reducer);
    reduce_in_team(context, merged, reducer, compress);
  }
}

void agree(Context& context) {
  ArrayPayload nothing(context.scratch(), nullptr, std::span<const Piece>());
  all_reduce(context, nothing, reducer_for(Dtype::u8, Op::sum));
}

}  // namespace gangline
