// A sequence of numbered calls among fixed members: the whole group, a subgroup, or the messages
// from one member to another. Within a lane, a member's index is its *seat*.
//
// A call takes a number, enters when every lower number has finished, and leaves. In between, its
// thread has the lane's channels to itself. Its timeout bounds the wait to enter, and then the
// rest.
#pragma once

#include <optional>
#include <set>

#include "base/waiter.hpp"
#include "base/yield_backoff.hpp"
#include "member/channel.hpp"
#include "member/layout.hpp"
#include "member/worker.hpp"

namespace gangline {

class Generation;

// Where a member is in a lane, for the heartbeat.
struct Position {
  enum class State { done, running, device };
  struct Flow {
    int peer;
    uint64_t sent, received;
    uint8_t wants;
  };

  uint64_t lane, finished;
  Signature signature;
  State state;
  bool blocking;
  Seconds elapsed;
  std::vector<Flow> flows;
};

class Communicator {
 public:
  Communicator(Generation&, uint64_t id, std::vector<int> members);

  uint64_t take_number();
  void skip(uint64_t number);  // for a call that will never enter
  void enter(uint64_t number, Signature, Seconds timeout, bool blocking);
  void leave(bool succeeded);  // a failure ends the generation

  template <class Body>
  void run(uint64_t number, const Signature& signature, Seconds timeout, bool blocking, Body body) {
    enter(number, signature, timeout, blocking);
    try {
      body();
    } catch (...) {
      leave(false);
      throw;
    }
    leave(true);
  }

  // Runs `job` on the lane's own thread, after the jobs posted before it.
  void post(std::packaged_task<void()> job);

  // For the call that has entered.

  const Layout& layout();
  Channel& channel(int seat);  // opened on first use, by the member with the lower seat
  Buffer scratch(size_t slot, size_t bytes) { return scratch_.at(slot).get(bytes); }
  void set_waiting_for_device(bool waiting) { on_device_ = waiting; }
  void note_progress() { traffic_.moved = true; }  // by a step that moved no bytes
  void check() { waiter_->check(Clock::now()); }

  // Calls `step`, which tries its channels without blocking, until it returns true.
  template <class Step>
  void drive(Step step) {
    Pace pace;
    for (begin_step(); !step(); begin_step()) rest(pace);
    if (pace.slept) set_awake();
  }

  // For any thread.

  Position position();
  void wake();
  void close();

  Generation& generation;
  const uint64_t id;
  const std::vector<int> members;
  const int me, size;

 private:
  struct Pace {
    Clock::time_point idle_since{};
    unsigned steps = 0;
    bool slept = false;
  };

  void begin_step();
  void rest(Pace&);
  void sleep();
  void set_awake();
  void open(Channel&, bool dial);
  void await_turn(uint64_t number, Seconds timeout, std::unique_lock<std::mutex>&);
  void pass_turn();
  void release();

  Traffic traffic_;
  YieldBackoff backoff_;
  std::optional<Layout> layout_;
  std::array<Scratch, 4> scratch_;
  std::vector<Channel*> by_seat_;
  std::atomic<bool> on_device_ = false;
  std::atomic<uint64_t> issued_ = 0;

  std::mutex mutex_;  // guards changes to the rest, and to the signature in `traffic_`
  std::condition_variable turn_;
  std::optional<Waiter> waiter_;
  std::vector<std::unique_ptr<Channel>> channels_;
  uint64_t finished_ = 0, succeeded_ = 0;  // the last call that is over, and the last that was made
  std::set<uint64_t> skipped_;
  std::thread::id runner_;  // of the call that has entered
  Clock::time_point entered_;
  bool blocking_ = false, closed_ = false;
  std::unique_ptr<Worker> worker_;
};

}  // namespace gangline
