// Which members of a communicator share a host. Every member works out the same layout, and so
// picks the same algorithm.
#pragma once

#include "transport/dial.hpp"

namespace gangline {

// The members that take part in one ring or one round of recursive doubling.
struct Team {
  std::vector<int> ranks;    // in the communicator
  std::vector<int> weights;  // how many members' values each one holds
  int me = 0;                // this member's index in `ranks`
  int total = 0;             // of the weights

  int size() const { return ranks.size(); }
  int wrap(int index) const { return (index % size() + size()) % size(); }
};

struct Layout {
  // `peers` are the communicator's members by rank, and `me` is this member's rank.
  Layout(const std::vector<const Peer*>& peers, int me);

  // Whether some host has a leader that acts for other members.
  bool hierarchical() const { return team.size() < team.total; }

  bool one_host = true;     // every link is shared memory, if it can be had
  bool one_machine = true;  // no link leaves this machine
  // On one host, every member. On several, the first member of each host, which is its leader.
  Team team;
  int leader;                  // this member's; itself, if it is in the team
  std::vector<int> followers;  // the members that this one leads
};

}  // namespace gangline
