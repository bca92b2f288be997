// A thread that listens on a member's data ports. It completes the handshake with the other members
// of the generation, and drops every other connection.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "transport/handshake.hpp"
#include "transport/link.hpp"

namespace gangline {

// What a peer has opened: a link, or else one more stream for the link that it has already.
struct Delivery {
  int from;
  std::unique_ptr<Link> link;
  int stream;
  Socket socket;  // of that stream
};

// Takes the links that peers open. Both methods run on the acceptor's thread.
class LinkReceiver {
 public:
  virtual ~LinkReceiver() = default;

  // Decides whether rank `from` may open a link for `queue`. If so, `deliver` follows.
  virtual Answer consider(uint64_t queue, int from) = 0;
  virtual void deliver(uint64_t queue, Delivery) = 0;
};

class Acceptor {
 public:
  // The listeners are non-blocking. A new connection must finish its handshake within `timeout`.
  Acceptor(std::vector<Fd> listeners, Seconds liveness, Seconds timeout);
  ~Acceptor();

  // Lets in the members of one generation.
  void admit(const Identity&, std::shared_ptr<LinkReceiver>);

  // Makes diallers wait until the next `admit`, since they may hear of a generation before we do.
  void expect();

 private:
  struct Dialler {
    Socket socket;
    uint64_t challenge;
    bool exhausted;              // there was no descriptor to spare for it
    bool shares_memory = false;  // it has sent a segment, even if the kernel has dropped that
    Fd segment{};
    Hello hello{};
    size_t heard = 0;        // bytes of the Hello
    short awaited = POLLIN;  // POLLRDHUP while it waits for the next generation
    Seconds age{};           // less any stop of this process
  };

  void run();
  void accept_from(const Fd& listener);
  static bool read_hello(Dialler&);
  bool advance(Dialler&);
  void answer(Dialler&);

  const std::vector<Fd> listeners_;
  const Seconds liveness_, timeout_;
  std::list<Dialler> diallers_;
  Fd spare_;  // given up at the descriptor limit, so that a peer can still be told of that limit
  WakeupFd wakeup_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;  // guards the next two
  Identity identity_{};
  std::shared_ptr<LinkReceiver> receiver_;
  std::thread thread_;
};

}  // namespace gangline
