// The collectives that pass whole chunks from member to member.
#include <array>

#include "collective/collectives.hpp"
#include "collective/transfer.hpp"

namespace gangline {
namespace {

// A whole payload on its way over one channel, as an Outgoing or Incoming for each chunk.
template <class Transfer>
struct Stream {
  Channel* channel;
  size_t chunks;
  size_t chunk = 0;
  Transfer transfer{};  // with no channel between chunks

  Stream(Communicator& lane, Payload* payload, int seat)
      : channel(payload ? &lane.channel(seat) : nullptr), chunks(payload ? payload->chunks() : 0) {}

  bool over() const { return chunk == chunks; }

  template <class Open, class Close>
  void pump(Open open, Close close) {
    if (over()) return;
    if (!transfer.channel) transfer = {channel, open(chunk)};
    if (!transfer.pump()) return;
    transfer = {};
    close(chunk++);
  }
};

}  // namespace

void send_and_receive(Communicator& lane, Payload* outgoing, int to, Payload* incoming, int from) {
  Stream<Outgoing> out(lane, outgoing, to);
  Stream<Incoming> in(lane, incoming, from);
  const bool same = outgoing == incoming;
  std::array<Buffer, 2> lent;  // chunks that have gone out and will come back
  lane.drive([&] {
    if (!same || out.chunk < in.chunk + 2) {
      out.pump([&](size_t chunk) { return lent[chunk % 2] = outgoing->open(chunk); },
               [&](size_t chunk) {
                 if (!same) outgoing->close(chunk);
                 lane.note_progress();
               });
    }
    if (!same || in.chunk < out.chunk) {
      in.pump([&](size_t chunk) { return same ? lent[chunk % 2] : incoming->open(chunk); },
              [&](size_t chunk) {
                incoming->close(chunk);
                lane.note_progress();
              });
    }
    return out.over() && in.over();
  });
}

// Each member passes bytes on as they arrive. A small payload goes down a binary tree, for few
// hops, and a large one down a chain, so that no member sends it twice.
void broadcast(Communicator& lane, Payload& payload, int root) {
  const int fan = payload.size <= 64 * KiB ? 2 : 1;
  const int place = (lane.me - root + lane.size) % lane.size;
  auto channel_to = [&](int other) { return &lane.channel((other + root) % lane.size); };
  for (size_t chunk = 0; chunk < payload.chunks(); ++chunk) {
    const Buffer data = payload.open(chunk);
    std::vector<Outgoing> sends;
    for (int child = place * fan + 1; child <= place * fan + fan && child < lane.size; ++child) {
      sends.push_back({channel_to(child), data});
    }
    Incoming receive{place > 0 ? channel_to((place - 1) / fan) : nullptr, data};
    lane.drive([&] {
      bool done = place == 0 || receive.pump();
      for (Outgoing& send : sends) done &= send.pump(place == 0 ? data.size() : receive.done);
      return done;
    });
    payload.close(chunk);
  }
}

// The first half of the ring, a chunk at a time, leaving the inputs as they are.
void reduce_scatter(Communicator& lane, std::span<Payload* const> inputs, Payload& output,
                    const Reducer& reducer) {
  auto behind = [&](int distance) { return (lane.me - distance + lane.size) % lane.size; };
  Channel* next = &lane.channel(behind(-1));
  Channel* previous = &lane.channel(behind(1));
  size_t chunks = 0;
  for (Payload* input : inputs) chunks = std::max(chunks, input->chunks());

  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    auto open = [&](Payload& payload) {
      return payload.size_of(chunk) ? payload.open(chunk) : Buffer();
    };
    auto close = [&](Payload& payload) {
      if (payload.size_of(chunk)) payload.close(chunk);
    };
    Bytes partial = open(*inputs[behind(1)]);
    for (int merged = 1; merged < lane.size; ++merged) {
      Payload& input = *inputs[behind(merged + 1)];
      const bool last = merged == lane.size - 1;
      const Bytes mine = open(input);
      const Buffer sum = last ? open(output) : lane.scratch(kEvenChunk + merged % 2, mine.size());
      Outgoing send{next, partial};
      Absorbing receive{previous, mine.size(), reducer.item_size};
      lane.drive([&] {
        const bool sent = send.pump();
        return receive.pump([&](Bytes arrived, size_t at) {
          reducer.merge(&sum[at], arrived.data(), &mine[at], arrived.size(), {merged, 1});
          if (last) reducer.finish(sum.subspan(at, arrived.size()), lane.size);
        }) && sent;
      });
      if (merged == 1) close(*inputs[behind(1)]);
      close(input);
      partial = sum;
    }
    close(output);
  }
}

}  // namespace gangline
