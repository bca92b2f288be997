#include "member/layout.hpp"

#include <unordered_map>

namespace gangline {

Layout::Layout(const std::vector<const Peer*>& peers, int me) : leader(me) {
  for (const Peer* peer : peers) {
    one_host &= peer->host == peers[0]->host;
    one_machine &= peer->machine == peers[0]->machine;
  }
  team.total = peers.size();
  std::unordered_map<int, int> places;
  for (int seat = 0; seat < team.total; ++seat) {
    const auto [place, is_new] =
        places.try_emplace(one_host ? seat : peers[seat]->host, team.size());
    if (is_new) {
      team.seats.push_back(seat);
      team.weights.push_back(0);
    }
    ++team.weights[place->second];
    const int first = team.seats[place->second];
    if (seat == me) team.me = place->second, leader = first;
    if (first == me && seat != me) followers.push_back(seat);
  }
}

}  // namespace gangline
