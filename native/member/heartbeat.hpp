// A thread that tells the coordinator that this member is alive, and which calls it is in. It never
// takes the GIL, so a member whose Python code is busy for minutes is not taken for dead.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>

#include "member/beat_connection.hpp"
#include "member/generation.hpp"
#include "member/meter.hpp"

namespace gangline {

class Heartbeat {
 public:
  struct Status {
    bool connected;
    bool trace_pending;  // the coordinator has yet to acknowledge some finished calls
    Seconds silence;     // since it last acknowledged a heartbeat, less any stop of this process
    std::string trouble;
  };

  Heartbeat(Route, Seconds liveness);
  ~Heartbeat();

  // Reports on `generation`, which may be null, looking at it once in each `beat`.
  void follow(std::shared_ptr<Generation> generation, Seconds beat);

  // If the generation is traced, sends the calls that the coordinator has not been sent yet.
  void flush_trace();

  // Tells the coordinator that this member has lost its control connection.
  void give_up();

  Status status();

 private:
  void run();

  // These need the lock.
  bool is_traced() const { return generation_ && generation_->is_traced(); }
  std::string look();
  void send_beat(std::string positions, bool extra);
  void send_beat_if_due(Clock::time_point now);

  const Seconds liveness_;
  WakeupFd wakeup_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;  // guards the rest
  BeatConnection connection_;
  std::shared_ptr<Generation> generation_;
  Seconds beat_;
  Meter meter_;
  Deadline next_trace_;
  // What the last regular beat said, and when.
  std::string reported_;
  Clock::time_point sent_;
  std::thread thread_;
};

}  // namespace gangline
