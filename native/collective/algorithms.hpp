// The ways in which a team can all-reduce. All leave the same bits with every member.
#pragma once

#include "collective/payload.hpp"
#include "reduce/reducer.hpp"

namespace gangline {

// One round: everybody sends everything to everybody.
void reduce_directly(Communicator&, const Team&, Buffer, const Reducer&);

// log2(size) rounds, each with the whole array.
void reduce_by_doubling(Communicator&, const Team&, Buffer, const Reducer&);

// Each link carries the array less than twice. There is at least one element for each member.
void reduce_round_ring(Communicator&, const Team&, Payload&, const Reducer&, size_t segment,
                       bool compress);

}  // namespace gangline
