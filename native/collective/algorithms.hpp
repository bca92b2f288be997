// The algorithms that work on payloads.
//
// No collective may return before every member is known to have made the same call. A channel
// checks the signature of the peer that it hears from, so a member knows that once it has heard,
// directly or through others, from everybody. Each collective here ensures that, and adds a round
// for it only where its own bytes would not. An empty transfer still carries the signature.
#pragma once

#include "collective/context.hpp"
#include "collective/operand.hpp"
#include "collective/table.hpp"

namespace gangline {

// Every member gets the same bits. If `compressed` is given, float32 goes between hosts as
// bfloat16, and that reducer merges it.
void all_reduce(Context&, Operand, const Reducer&, const Reducer* compressed = nullptr);

// Moves nothing but signatures. This is also the whole of `sync`.
void agree(Context&);

void broadcast(Context&, Payload&, int root);

// Writes only to the root's payload.
void reduce(Context&, Payload&, const Reducer&, int root);

// Merges `inputs[rank]` of all members into the `output` of that rank.
void reduce_scatter(Context&, std::span<const Operand> inputs, Operand output, const Reducer&);

// The ways in which a team can all-reduce.

// One round, in which every member sends its whole array to every other.
void reduce_directly(Context&, const Team&, Buffer, const Reducer&);

// log2(size) rounds, each with the whole array.
void reduce_by_doubling(Context&, const Team&, Buffer, const Reducer&);

// Each link carries the array less than twice. There is at least one element for each member.
void reduce_round_ring(Context&, const Team&, Payload&, const Reducer&, size_t segment);

// The segments into which that ring cuts a chunk, each with the member at which it starts.
std::vector<Stretch> ring_segments(size_t chunk_size, int members, const Reducer&, size_t segment);

// The `segment` of an all-reduce's ring.
size_t segment_size(const Layout&);

// Each member sends the array at most twice, over 2 * log2(size) pipelined steps. It is not empty.
void reduce_by_double_tree(Context&, const Team&, Payload&, const Reducer&);

// The two halves of an all-reduce, for a team. Neither moves a signature for an empty part.

// Merges `inputs[i]` of all members into the `output` of member i.
void merge_directly(Context&, const Team&, std::span<const Operand> inputs, Operand output,
                    const Reducer&, bool finish);

// Member i has the outputs of `parts[i]`. Afterwards every member has those of all parts.
void spread(Context&, const Team&, std::span<const Operand> parts);

}  // namespace gangline
