// Where the members of a lane are. Every member works out the same layout, and so picks the same
// algorithm.
#pragma once

#include <vector>

#include "transport/dial.hpp"

namespace gangline {

// The members that take part in one ring or one round of doubling.
struct Team {
  std::vector<int> seats;    // their indices in the lane
  std::vector<int> weights;  // how many members each one stands for
  int me = 0;
  int total = 0;  // of the weights

  int size() const { return seats.size(); }
  int wrap(int index) const { return (index % size() + size()) % size(); }
};

struct Layout {
  // `peers` are the lane's members in its own order.
  Layout(const std::vector<const Peer*>& peers, int me);

  bool one_host = true;     // every link is shared memory, if it can be had
  bool one_machine = true;  // no link leaves this machine
  // On one host, everybody. On several, the first member of each host, which leads it.
  Team team;
  int leader;                  // this member's; itself, if it is in the team
  std::vector<int> followers;  // the members that this one leads
};

}  // namespace gangline
