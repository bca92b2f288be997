// The links of one queue, and the loop that polls them.
//
// A link opens when a call first needs it. A call makes progress by trying its channels again and
// again, none of which blocks. When a whole pass moves nothing, the loop spins for a moment, then
// yields, and then sleeps in poll() on the channels that the pass was waiting for.
//
// One thread at a time uses this class, except where a method says otherwise.
#pragma once

#include "base/waiter.hpp"
#include "base/yield_backoff.hpp"
#include "member/channel.hpp"
#include "member/generation.hpp"
#include "member/layout.hpp"

namespace gangline {

// The id of the whole group's queue of collectives.
inline constexpr uint64_t kWorld = 0;

inline constexpr const char* kLimitAdvice =
    "; raise it with ulimit -n, or close the subgroups that are no longer needed";

// The members of a communicator.
struct Members {
  std::vector<int> ranks;  // for each of its ranks, that member's rank in the whole group
  int me;                  // this member's rank in the communicator
  bool subgroup;           // so a member may close it while the generation goes on

  int size() const { return ranks.size(); }
};

class Links {
 public:
  Links(Generation&, uint64_t queue, const Members&, Waiter&);

  // Waits until the generation knows its peers. `layout` and `dial` need that.
  void await_peers();
  const Layout& layout() const { return *layout_; }

  // The channel to a rank of the communicator. It has no link until one of the two dials.
  Channel& channel(int rank) { return by_rank_[rank] ? *by_rank_[rank] : add_channel(rank); }

  // Opens the channel's link, unless the peer has done so or is about to.
  void dial(Channel& channel) {
    if (!channel.link && !channel.dialled) open(channel);
  }

  // Asks the peer whether the link broke because it has closed the subgroup. Returns a Fault that
  // says so, or else the one that it was given.
  Fault explain_broken_link(const Fault&);

  // After a failure, keeps the peers from using any more of the calls' memory. Until then, what was
  // being sent must stay allocated, so it belongs to a call or to the scratch pool.
  void withdraw();

  // Calls `step`, which tries its channels without blocking, until it returns true.
  template <class Step>
  void drive(Step step) {
    Pace pace;
    for (begin_step(); !step(); begin_step()) rest(pace);
    if (pace.slept) set_awake();
  }

  // The longest silence since `forget_silence`.
  Silence silence() const { return {silence_from_, silence_length()}; }
  void forget_silence() { silence_length_.store({}, std::memory_order_relaxed); }

  // These three may be called from any thread.
  Clock::duration silence_length() const { return silence_length_.load(std::memory_order_relaxed); }
  void expect_delivery() { delivery_ = true; }  // a peer may have opened a link
  std::vector<Flow> flows(bool waiting);        // with their `wants` only if `waiting`

  Traffic traffic;
  bool background = false;    // the program is computing beside this call, so spare the core
  bool gpus_possible = true;  // until the members learn that one of them has none; see windows.cpp

 private:
  // What one `drive` remembers between its passes.
  struct Pace {
    Clock::time_point idle_since{};
    unsigned steps = 0, spins = 0;
    bool slept = false;
  };

  Channel& add_channel(int rank);
  void open(Channel&);
  void add_streams();
  Dial dial_to(int peer, size_t pipe_capacity = 0, std::function<void()> challenged = [] {});
  void collect();
  void begin_step();
  void rest(Pace&);
  void sleep(Clock::duration idle);
  void set_asleep(std::span<Channel* const>);
  void set_awake() { set_asleep({}); }

  Generation& generation_;
  const uint64_t queue_;
  const Members& members_;
  Waiter& waiter_;
  YieldBackoff backoff_;
  std::optional<Layout> layout_;
  std::vector<Channel*> by_rank_;
  std::atomic<bool> delivery_ = true;
  Clock::time_point silence_from_;
  std::atomic<Clock::duration> silence_length_{};
  std::mutex mutex_;  // guards changes to the list of channels, and to each one's `asleep`
  std::vector<std::unique_ptr<Channel>> channels_;
};

}  // namespace gangline
