// One member's view of one generation: who the others are, its lanes, and whether it has ended.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "member/communicator.hpp"
#include "transport/dial.hpp"

namespace gangline {

class Generation {
 public:
  Generation(const Identity& self, Seconds liveness_, Seconds call_timeout_)
      : identity(self), liveness(liveness_), call_timeout(call_timeout_) {}

  // Gives the peers, by rank, once and before any collective. `sharers` is how many members of this
  // machine there are for each core, rounded up.
  void connect(std::vector<Peer> peers, int sharers);
  bool connected() const { return connected_; }
  const Peer& peer(int rank) const { return peers_[rank]; }
  int sharers() const { return sharers_; }

  // Finds or makes a lane. `members` are its ranks in its own order, and include this member's.
  Communicator& lane(uint64_t id, std::vector<int> members);

  // A link that a peer has opened waits here until its lane needs it.
  void deliver(uint64_t lane, int from, std::unique_ptr<Link>);
  std::unique_ptr<Link> claim(uint64_t lane, int from);

  // Makes every current and later call throw. Links stay open, so that peers hear the first cause
  // from the coordinator and do not see a cascade of closed sockets.
  void end();

  // Ends the generation and frees its links and threads. Calls may still be on their way out.
  void close();

  std::vector<Position> positions();

  // Notes which thread makes a call. While there has been only one, its waits can form a cycle.
  void note_caller();

  const Identity identity;
  const Seconds liveness, call_timeout;
  const Origin origin;
  std::atomic<bool> ended = false;

 private:
  std::vector<Communicator*> all_lanes();

  std::vector<Peer> peers_;
  int sharers_ = 1;
  std::atomic<bool> connected_ = false;
  std::atomic<std::thread::id> caller_;
  std::atomic<bool> many_callers_ = false;
  std::mutex mutex_;  // guards the rest
  std::map<uint64_t, std::unique_ptr<Communicator>> lanes_;
  std::map<std::pair<uint64_t, int>, std::unique_ptr<Link>> unclaimed_;
};

}  // namespace gangline
