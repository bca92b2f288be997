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

  Stream(Context& context, Payload* payload, int rank)
      : channel(payload ? context.channel(rank) : nullptr),
        chunks(payload ? payload->chunks() : 0) {}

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

void send_and_receive(Context& context, Payload* outgoing, int to, Payload* incoming, int from) {
  Stream<Outgoing> out(context, outgoing, to);
  Stream<Incoming> in(context, incoming, from);
  const bool same = outgoing == incoming;
  std::array<Buffer, 2> lent;  // chunks that have gone out and will come back
  context.drive([&] {
    if (!same || out.chunk < in.chunk + 2) {
      out.pump([&](size_t chunk) { return lent[chunk % 2] = outgoing->open(chunk); },
               [&](size_t chunk) {
                 if (!same) outgoing->close(chunk);
                 context.note_progress();
               });
    }
    if (!same || in.chunk < out.chunk) {
      in.pump([&](size_t chunk) { return same ? lent[chunk % 2] : incoming->open(chunk); },
              [&](size_t chunk) {
                incoming->close(chunk);
                context.note_progress();
              });
    }
    return out.over() && in.over();
  });
}

}  // namespace gangline
