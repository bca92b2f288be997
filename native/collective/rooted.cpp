// Broadcast and reduce.
//
// A small payload travels a binomial tree, inside the rounds of a dissemination barrier. In round
// k, each member sends to the one 2^k places away, and hears from the one 2^k places the other way.
// Most of those transfers are bare signatures, and the ones that are edges of the tree also carry
// the payload. After log2(size) rounds every member has heard from all, at no extra cost in time.
//
// A large payload travels a chain, in which each member passes bytes on as they arrive, so that no
// member sends or receives it twice. A member's *place* is its distance after the root.
#include "collective/algorithms.hpp"
#include "collective/table.hpp"
#include "collective/transfer.hpp"

namespace gangline {
namespace {

void broadcast_by_tree(Context& context, Buffer data, int place) {
  for (int distance = 1; distance < context.size; distance *= 2) {
    const bool sends = place < distance && place + distance < context.size;
    const bool receives = place >= distance && place < 2 * distance;
    complete(context, Outgoing{context.channel(context.after(distance)), sends ? data : Buffer()},
             Incoming{context.channel(context.after(-distance)), receives ? data : Buffer()});
  }
}

void broadcast_by_chain(Context& context, Buffer data, int place) {
  const bool first = place == 0, last = place == context.size - 1;
  Incoming receive{first ? nullptr : context.channel(context.after(-1)), data};
  Outgoing send{last ? nullptr : context.channel(context.after(1)), data};
  context.drive([&] {
    const bool received = first || receive.pump();
    return (last || send.pump(first ? data.size() : receive.done)) && received;
  });
}

// `sum` is where this member may put the merged values of the members below it in the tree.
void reduce_by_tree(Context& context, Bytes own, Buffer sum, const Reducer& reducer, int place) {
  Bytes partial = own;
  for (int distance = 1; distance < context.size; distance *= 2) {
    const bool sends = place % (2 * distance) == distance;
    const bool receives = place % (2 * distance) == 0 && place + distance < context.size;
    const Weights weights{distance, std::min(distance, context.size - place - distance)};
    Outgoing send{context.channel(context.after(-distance)), sends ? partial : Bytes()};
    Absorbing receive{context.channel(context.after(distance)), receives ? own.size() : 0,
                      reducer.item_size};
    context.drive([&] {
      const bool sent = send.pump();
      return receive.pump([&](Bytes arrived, size_t at) {
        reducer.merge(&sum[at], &partial[at], arrived.data(), arrived.size(), weights);
      }) && sent;
    });
    if (receives) partial = sum;
  }
  if (place == 0) reducer.finish(sum, context.size);
}

void reduce_by_chain(Context& context, Bytes own, Buffer sum, const Reducer& reducer, int place) {
  const int behind = context.size - 1 - place;
  Absorbing receive{behind ? context.channel(context.after(1)) : nullptr, own.size(),
                    reducer.item_size};
  Outgoing send{place ? context.channel(context.after(-1)) : nullptr, behind ? sum : own};
  context.drive([&] {
    const bool received = !behind || receive.pump([&](Bytes arrived, size_t at) {
      reducer.merge(&sum[at], &own[at], arrived.data(), arrived.size(), {1, behind});
      if (place == 0) reducer.finish(sum.subspan(at, arrived.size()), context.size);
    });
    return (place == 0 || send.pump(behind ? receive.done : own.size())) && received;
  });
}

}  // namespace

void broadcast(Context& context, Payload& payload, int root) {
  const Algorithm algorithm = choose(Kind::broadcast, context.layout(), context.size, payload.size);
  const auto pass_on = algorithm == Algorithm::tree ? broadcast_by_tree : broadcast_by_chain;
  if (algorithm == Algorithm::chain) agree(context);
  for (size_t chunk = 0; chunk < payload.chunks(); payload.close(chunk++)) {
    pass_on(context, payload.open(chunk), context.after(-root));
  }
}

void reduce(Context& context, Payload& payload, const Reducer& reducer, int root) {
  const Algorithm algorithm = choose(Kind::reduce, context.layout(), context.size, payload.size);
  const auto merge = algorithm == Algorithm::tree ? reduce_by_tree : reduce_by_chain;
  if (algorithm == Algorithm::chain) agree(context);
  const int place = context.after(-root);
  const bool in_the_middle = place > 0 && place < context.size - 1;
  const ScratchPool::Lease scratch = context.scratch().take(in_the_middle ? payload.size_of(0) : 0);
  for (size_t chunk = 0; chunk < payload.chunks(); payload.close(chunk++)) {
    const Buffer own = payload.open(chunk);
    merge(context, own, in_the_middle ? scratch.buffer().first(own.size()) : own, reducer, place);
  }
}

}  // namespace gangline
