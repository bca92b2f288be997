// Picks a collective's algorithm from its size, the number of members, and where they are.
#pragma once

#include <atomic>

#include "member/layout.hpp"
#include "member/signature.hpp"

namespace gangline {

enum class Algorithm : uint8_t {
  direct,       // every member sends to every other that needs its bytes
  doubling,     // log2(n) rounds, each over twice the distance of the one before
  ring,         // n - 1 steps for each pass, all between the same neighbours
  double_tree,  // two pipelined binary trees, each with half of the bytes
  binary_tree,  // one such tree
  chain,        // from each host to the next, pipelined
  all_reduce,   // a reduce-scatter as an all-reduce, of which each member keeps a part
};

inline constexpr std::array<std::string_view, 7> kAlgorithmNames{
    "direct", "doubling", "ring", "double_tree", "binary_tree", "chain", "all_reduce"};

// The decisions that the table makes.
enum class Task {
  all_reduce,       // among the members of one rail
  rooted,           // a broadcast or a reduce
  reduce_scatter,   // its size is that of one member's whole input
  announce,         // sending the prefaces and the eager arrays of a gather or a scatter
  announce_to_all,  // the same for an all-gather
  spread,           // the other arrays of an all-gather; its size is that of them all
};

// The arguments must be the same on every member, so that all pick the same algorithm.
Algorithm choose(Task, const Layout&, int members, size_t bytes);

// How many rails share an all-reduce between hosts. With none, the leaders do all the work.
int rails_for(const Layout&, size_t bytes);

// For tests and for the model: a forced one is used for every task that has it, at every size.
inline constexpr Algorithm kNotForced{UINT8_MAX};
inline std::atomic<Algorithm> forced_algorithm = kNotForced;

}  // namespace gangline
