// Every wait of a call goes through its Waiter, so every wait can be ended.
#pragma once

#include <poll.h>

#include <atomic>
#include <vector>

#include "base/basics.hpp"
#include "base/fd.hpp"

namespace gangline {

class Waiter {
 public:
  // The longest sleep, and so the longest that Ctrl-C goes unnoticed.
  static constexpr std::chrono::milliseconds kNap{50};

  // Called about once in each nap of a long call. It stops the call by throwing.
  static inline void (*interrupt)() = [] {};

  explicit Waiter(const std::atomic<bool>& ended) : ended_(ended) {}

  void start(Clock::time_point now, Seconds timeout);

  // Throws if the generation has ended or the call's time is up.
  void check(Clock::time_point now);

  // Sleeps until one of `fds` is ready or `wake()` is called, for one nap at most.
  void nap(std::vector<pollfd>& fds);

  // Sleeps until `fd` is ready, and returns false if that takes longer than `timeout`. Time in
  // which this process was stopped does not count.
  bool wait_for(int fd, short events, Seconds timeout = Seconds::max());

  // These two may be called from any thread.
  void wake() const { wakeup_.signal(); }
  bool napping(Clock::time_point now) const { return now - napped_.load() < 4 * kNap; }

 private:
  const std::atomic<bool>& ended_;
  WakeupFd wakeup_;
  Seconds timeout_{};
  Clock::time_point started_, interrupted_;
  std::atomic<Clock::time_point> napped_{};
};

}  // namespace gangline
