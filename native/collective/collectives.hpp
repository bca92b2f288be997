// The collectives. Each runs inside a call that has entered its lane, and names members by seat.
#pragma once

#include "collective/payload.hpp"
#include "reduce/reducer.hpp"

namespace gangline {

// Every result depends on bytes from every member, each checked on its way, so this does not return
// before all signatures are confirmed. `compress` sends float32 as bfloat16 between hosts.
void all_reduce(Communicator&, Payload&, const Reducer&, bool compress = false);

// Returns when every member is known to be in this call with the same signature. The collectives
// below check only the peers that they hear from, so a call starts with this or an `all_reduce`.
void agree(Communicator&);

void broadcast(Communicator&, Payload&, int root);

// Merges `inputs[seat]` of all members into the `output` of the member in that seat.
void reduce_scatter(Communicator&, std::span<Payload* const> inputs, Payload& output,
                    const Reducer&);

// Sends one payload while it receives another. Either may be null. If they are the same one, each
// chunk goes out and is then replaced by what comes back.
void send_and_receive(Communicator&, Payload* outgoing, int to, Payload* incoming, int from);

}  // namespace gangline
