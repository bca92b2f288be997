// Chooses how to all-reduce, from the array's size and where the members are.
#include <array>

#include "collective/algorithms.hpp"
#include "collective/collectives.hpp"
#include "collective/transfer.hpp"

namespace gangline {
namespace {

// The payload of a member that leads its host. A chunk opens as the whole host's values, merged,
// and on closing goes back to everybody there.
class HostsPayload final : public Payload {
 public:
  HostsPayload(Communicator& lane, Payload& own, const Reducer& reducer)
      : Payload(own.size), lane_(lane), own_(own), reducer_(reducer) {}

  Buffer open(size_t chunk) override {
    const Buffer data = chunks_[chunk % 2] = own_.open(chunk);
    int merged = 1;
    for (int seat : lane_.layout().followers) {
      Absorbing transfer{&lane_.channel(seat), data.size(), reducer_.item_size};
      lane_.drive([&] {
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
    for (int seat : lane_.layout().followers)
      sends.push_back({&lane_.channel(seat), chunks_[chunk % 2]});
    lane_.drive([&] { return pump_all(sends); });
    own_.close(chunk);
  }

 private:
  Communicator& lane_;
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

void reduce_in_team(Communicator& lane, Payload& payload, const Reducer& reducer, bool compress) {
  const Layout& layout = lane.layout();
  const Team& team = layout.team;
  const size_t small = layout.one_host ? 16 * KiB : 64 * KiB;
  if (team.size() > 1 && payload.size > std::max(small, team.size() * reducer.item_size)) {
    return reduce_round_ring(lane, team, payload, reducer, segment_size(layout),
                             compress && !layout.one_host);
  }
  for (size_t chunk = 0; chunk < payload.chunks(); ++chunk) {
    const Buffer data = payload.open(chunk);
    if (layout.one_host && team.size() > 2 && team.size() <= 16 &&
        data.size() * team.size() <= small) {
      reduce_directly(lane, team, data, reducer);
    } else if (team.size() > 1) {
      reduce_by_doubling(lane, team, data, reducer);
    }
    payload.close(chunk);
  }
}

}  // namespace

void all_reduce(Communicator& lane, Payload& payload, const Reducer& reducer, bool compress) {
  const Layout& layout = lane.layout();
  if (layout.leader != lane.me) {
    send_and_receive(lane, &payload, layout.leader, &payload, layout.leader);
  } else if (layout.followers.empty()) {
    reduce_in_team(lane, payload, reducer, compress);
  } else {
    HostsPayload hosts(lane, payload, reducer);
    reduce_in_team(lane, hosts, reducer, compress);
  }
}

void agree(Communicator& lane) {
  HostPayload nothing(lane, {});
  all_reduce(lane, nothing, reducer_for(Dtype::u8, Op::sum));
}

}  // namespace gangline
