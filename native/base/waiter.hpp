// Every wait of a call goes through a Waiter, so every wait can be ended: by the end of the
// generation, by a deadline, or by Ctrl-C.
#pragma once

#include <poll.h>

#include <atomic>
#include <functional>
#include <utility>

#include "base/basics.hpp"
#include "base/fd.hpp"

namespace gangline {

// The owner of a call, who is told before the call waits or works for more than a moment.
class WaitListener {
 public:
  virtual void before_wait() {}  // may be called many times

 protected:
  ~WaitListener() = default;
};

class Waiter {
 public:
  // The longest sleep, and so the longest that Ctrl-C goes unnoticed.
  static constexpr std::chrono::milliseconds kNap{50};

  // Runs the program's signal handlers, about once in each kNap of a long call. It stops the call
  // by throwing.
  static inline void (*interrupt)() = [] {};

  // `overdue` is called when the deadline has passed, and after a stop of the process. It throws,
  // or returns the next deadline.
  Waiter(const std::atomic<bool>& ended, std::function<Deadline(Clock::time_point)> overdue)
      : ended_(ended), overdue_(std::move(overdue)) {}

  // Starts on a call. One that is over within kNap never stops for the signal handlers.
  void begin(Clock::time_point now, WaitListener& listener) {
    interrupted_ = now;
    listener_ = &listener;
  }

  // `check` and `nap` do this themselves.
  void before_wait() {
    if (listener_) listener_->before_wait();
  }

  // Brings the deadline forward, if this one is earlier.
  void limit(Deadline deadline) { deadline_ = std::min(deadline_, deadline); }

  // Returns for how long the process has been stopped in a wait, since this was last asked.
  Seconds take_stopped_time() { return std::exchange(stopped_, {}); }

  // Throws if the wait must stop.
  void check(Clock::time_point now);

  // Sleeps until one of `fds` is ready or `wake()` is called, for kNap at most.
  void nap(std::vector<pollfd>& fds);

  // Sleeps until one of `fds` is ready, and returns false if that takes longer than `timeout`.
  // Time in which this process was stopped does not count.
  bool wait_for(std::vector<pollfd>& fds, Seconds timeout);

  // These two may be called from any thread.
  void wake() const { wakeup_.signal(); }
  bool napping(Clock::time_point now) const { return now - napped_.load() < 4 * kNap; }

 private:
  const std::atomic<bool>& ended_;
  const std::function<Deadline(Clock::time_point)> overdue_;
  WaitListener* listener_ = nullptr;
  WakeupFd wakeup_;
  Deadline deadline_ = Deadline::max();
  Clock::time_point interrupted_;
  Seconds stopped_{};
  std::atomic<Clock::time_point> napped_{};
};

}  // namespace gangline
