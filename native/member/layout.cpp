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
  for (int rank = 0; rank < team.total; ++rank) {
    const auto [place, is_new] =
        places.try_emplace(one_host ? rank : peers[rank]->host, team.size());
    if (is_new) {
      team.ranks.push_back(rank);
      team.weights.push_back(0);
    }
    ++team.weights[place->second];
    const int first = team.ranks[place->second];
    if (rank == me) team.me = place->second, leader = first;
    if (first == me && rank != me) followers.push_back(rank);
  }
}

}  // namespace gangline
