// Picks a collective's algorithm from its size, the number of members, and where they are.
#pragma once

#include "member/layout.hpp"
#include "member/signature.hpp"

namespace gangline {

enum class Algorithm {
  direct,    // every member sends to every other
  doubling,  // recursive doubling
  ring,
  tree,   // a binomial tree
  chain,  // from each member to the next, pipelined
};

// The arguments must be the same on every member, so that all pick the same algorithm.
Algorithm choose(Kind, const Layout&, int members, size_t bytes);

}  // namespace gangline
