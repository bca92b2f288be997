// Yields while waiting. If yields start to cost whole time slices, because other programs are busy,
// it tells the caller to sleep instead.
//
// When the other threads on a core are members that also wait, a yield comes back in microseconds,
// and costs far less than a sleep and its wake-up. When one of them computes, a yield loses a whole
// time slice, while a thread that slept would have been let in at once. So a slow yield stops the
// yielding for a while, and for twice as long if another follows soon.
#pragma once

#include <sched.h>

#include <algorithm>

#include "base/basics.hpp"

namespace gangline {

class YieldBackoff {
 public:
  // Returns false if the caller had better sleep. A yield may wait for each of the `sharers`, the
  // members that take turns on this core, without counting as slow.
  bool yield(Clock::time_point now, int sharers) {
    if (now < resume_) return false;
    sched_yield();
    const auto after = Clock::now();
    if (after - now < kSlow * sharers) {
      ++quick_;
    } else {
      pause_ = quick_ < kClose ? std::min<Clock::duration>(2 * pause_, kLongestPause) : kSlow;
      resume_ = after + pause_;
      quick_ = 0;
    }
    return true;
  }

 private:
  static constexpr std::chrono::milliseconds kSlow{1}, kLongestPause{100};
  static constexpr uint64_t kClose = 32;  // quick yields between two slow ones

  Clock::time_point resume_;
  Clock::duration pause_ = kSlow;
  uint64_t quick_ = 0;
};

}  // namespace gangline
