// The algorithms that work on payloads.
//
// No collective may return before every member is known to have made the same call. A channel
// checks the signature of the peer that it hears from, so a member knows that once it has heard,
// directly or through others, from everybody. Each function here ensures that, and adds a round for
// it only where its own bytes would not. An empty transfer still carries the signature.
#pragma once

#include "collective/context.hpp"
#include "collective/payload.hpp"

namespace gangline {

// Every member gets the same bits. `compress` sends float32 as bfloat16 between hosts.
void all_reduce(Context&, Payload&, const Reducer&, bool compress = false);

// Moves nothing but signatures. This is also the whole of `sync`.
void agree(Context&);

void broadcast(Context&, Payload&, int root);

// Writes only to the root's payload.
void reduce(Context&, Payload&, const Reducer&, int root);

// Merges `inputs[rank]` of all members into the `output` of that rank.
void reduce_scatter(Context&, std::span<Payload* const> inputs, Payload& output, const Reducer&);

// The ways in which a team can all-reduce.

// One round, in which every member sends its whole array to every other.
void reduce_directly(Context&, const Team&, Buffer, const Reducer&);

// log2(size) rounds, each with the whole array.
void reduce_by_doubling(Context&, const Team&, Buffer, const Reducer&);

// Each link carries the array less than twice. There is at least one element for each member.
void reduce_round_ring(Context&, const Team&, Payload&, const Reducer&, size_t segment,
                       bool compress);

}  // namespace gangline
