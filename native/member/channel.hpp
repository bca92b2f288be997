// A lane's link to one peer. It puts the signature ahead of each call's bytes, checks the peer's,
// and counts what has moved. Algorithms see channels and nothing below them.
#pragma once

#include <atomic>
#include <vector>

#include "member/signature.hpp"
#include "transport/link.hpp"

namespace gangline {

class Channel;

// What the channels of one lane share with the loop that drives them.
struct Traffic {
  int rank;
  Signature signature;
  bool moved = false;
  std::vector<Channel*> blocked;
};

class Channel {
 public:
  Channel(Traffic& traffic, int other) : peer(other), traffic_(traffic) {}

  // None of these blocks. Each throws Fault for a broken link or a call that disagrees.
  size_t send(Bytes);
  size_t receive(Buffer);
  Bytes peek(size_t most, size_t unit);  // a whole number of units
  void consume(size_t size);

  // Whether the signature of the current call has gone to the peer, and has come from it.
  bool announced() const { return announced_ == traffic_.signature.call; }
  bool confirmed() const { return confirmed_ == traffic_.signature.call; }

  const int peer;  // its rank in the whole group
  std::unique_ptr<Link> link;
  uint8_t blocked_on = 0;  // Wants

  // Read by the heartbeat.
  std::atomic<uint64_t> sent = 0, received = 0;
  std::atomic<uint8_t> sleeps_on = 0;

 private:
  template <class Move>
  auto guarded(Move);
  void count(std::atomic<uint64_t>& total, size_t size, Wants otherwise);
  void confirm();

  Traffic& traffic_;
  uint64_t announced_ = 0, confirmed_ = 0;
  size_t header_sent_ = 0, header_received_ = 0, peeked_ = 0;
  Signature theirs_;
};

}  // namespace gangline
