// A thread that answers a member's data ports, lets its peers in and drops everybody else.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "transport/handshake.hpp"
#include "transport/link.hpp"

namespace gangline {

class Acceptor {
 public:
  using Deliver = std::function<void(uint64_t lane, int from, std::unique_ptr<Link>)>;

  // The listeners are non-blocking. A caller has `timeout` to say Hello.
  Acceptor(std::vector<Fd> listeners, Seconds timeout);
  ~Acceptor();

  // Lets in the members of one generation. `deliver` runs on the acceptor's thread.
  void admit(const Identity&, Deliver deliver);

  // Until the next `admit`, callers wait: they may have heard of the generation before we have.
  void expect();

 private:
  struct Caller {
    Fd socket, segment;
    uint64_t challenge;
    Clock::time_point arrived;
    Hello hello{};
    size_t heard = 0;
  };

  void run();
  void greet(const Fd& listener);
  static bool listen_to(Caller&);
  bool settle(Caller&);

  const std::vector<Fd> listeners_;
  const Seconds timeout_;
  std::list<Caller> callers_;
  WakeupFd wakeup_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;  // guards the next two
  std::optional<Identity> identity_;
  Deliver deliver_;
  std::thread thread_;
};

}  // namespace gangline
