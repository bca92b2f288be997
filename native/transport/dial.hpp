// Opens a link to another member's Acceptor.
#pragma once

#include <functional>

#include "base/waiter.hpp"
#include "transport/handshake.hpp"
#include "transport/link.hpp"

namespace gangline {

struct Peer {
  std::string address;  // numeric, or a name that the dialler can resolve
  int port;
  std::string socket;  // the abstract name of its Unix socket
  int host;            // equal for members that may share memory
  int machine;         // equal for members whose TCP is loopback
};

struct Dial {
  const Identity& self;
  uint64_t queue;
  int to;
  const Peer& peer;
  size_t pipe_capacity;  // 0 for TCP alone
  Waiter& waiter;
  Seconds liveness;                  // the longest wait for the peer's challenge
  std::function<void()> challenged;  // from then on, the coordinator can see what is awaited

  struct Outcome {
    Answer answer;
    std::unique_ptr<Link> link;  // only if it was accepted
  };

  // Uses shared memory if both sides can map it, or else TCP. Throws std::system_error.
  Outcome open() const;

  // Opens one more TCP connection for a link that exists. It is empty if that was not possible.
  Socket open_stream(int number) const;
};

}  // namespace gangline
