// Reduce-scatter: the first half of the ring, a chunk at a time, leaving the inputs as they are.
//
// Part r starts at member r + 1 and goes once round the ring. Each member merges its own values
// into it on the way, and member r is the last to do so.
#include "collective/algorithms.hpp"
#include "collective/transfer.hpp"

namespace gangline {

void reduce_scatter(Context& context, std::span<Payload* const> inputs, Payload& output,
                    const Reducer& reducer) {
  size_t chunks = 0;
  for (Payload* input : inputs) chunks = std::max(chunks, input->chunks());
  // A member hears from everybody through its own part, unless that part is empty.
  if (context.size > 2 && std::ranges::count(inputs, 0u, &Payload::size)) agree(context);
  Channel* next = context.channel(context.after(1));
  Channel* previous = context.channel(context.after(-1));

  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    auto open = [&](Payload& payload) {
      return payload.size_of(chunk) ? payload.open(chunk) : Buffer();
    };
    auto close = [&](Payload& payload) {
      if (payload.size_of(chunk)) payload.close(chunk);
    };
    std::array<ScratchPool::Lease, 2> sums;  // one is being sent while the other is filled
    Bytes partial = open(*inputs[context.after(-1)]);
    for (int merged = 1; merged < context.size; ++merged) {
      Payload& input = *inputs[context.after(-merged - 1)];
      const bool last = merged == context.size - 1;
      const Bytes mine = open(input);
      sums[merged % 2] = {};
      const Buffer sum =
          last ? open(output) : (sums[merged % 2] = context.scratch().take(mine.size())).buffer();
      Outgoing send{next, partial};
      Absorbing receive{previous, mine.size(), reducer.item_size};
      context.drive([&] {
        const bool sent = send.pump();
        return receive.pump([&](Bytes arrived, size_t at) {
          reducer.merge(&sum[at], arrived.data(), &mine[at], arrived.size(), {merged, 1});
          if (last) reducer.finish(sum.subspan(at, arrived.size()), context.size);
        }) && sent;
      });
      if (merged == 1) close(*inputs[context.after(-1)]);
      close(input);
      partial = sum;
    }
    close(output);
  }
}

}  // namespace gangline
