#include "member/heartbeat.hpp"

#include <algorithm>
#include <cmath>

#include "base/thread.hpp"
#include "member/beat.hpp"

namespace gangline {
namespace {

// A member that computes, or waits in a barrier, keeps its position, and sends it again when it is
// this old. The coordinator counts an outage from the last heartbeat before it.
constexpr Seconds kOldestBeat{0.5};

// A sleep that ends later than it should by more than this was a stop of the process.
constexpr Seconds kOversleep{0.1};
constexpr Seconds kLongestSleep{0.5};

// For each this many calls in a beat, the next trace waits one more interval. That bounds the
// coordinator's work, however fast the members make calls.
constexpr double kCallsPerInterval = 100;

}  // namespace

Heartbeat::Heartbeat(Route route, Seconds liveness)
    : liveness_(liveness),
      connection_(std::move(route), liveness),
      beat_(liveness / 4),
      thread_(start_thread("gangline-beat", [this] { run(); })) {}

Heartbeat::~Heartbeat() {
  stopping_ = true;
  wakeup_.signal();
  thread_.join();
}

void Heartbeat::follow(std::shared_ptr<Generation> generation, Seconds beat) {
  flush_trace();
  std::lock_guard lock(mutex_);
  generation_ = std::move(generation);
  beat_ = beat;
  meter_ = {};
  next_trace_ = {};
  wakeup_.signal();
}

void Heartbeat::flush_trace() {
  std::lock_guard lock(mutex_);
  if (!is_traced()) return;
  send_beat(look(), true);
  wakeup_.signal();
}

void Heartbeat::give_up() {
  std::lock_guard lock(mutex_);
  connection_.send("");
}

Heartbeat::Status Heartbeat::status() {
  std::lock_guard lock(mutex_);
  return {connection_.is_open(), is_traced() && !connection_.is_acknowledged(),
          connection_.silence(), connection_.trouble()};
}

// Brings the meter up to date, and returns the packed positions.
std::string Heartbeat::look() {
  if (!generation_) return pack_positions(0, {});
  // In this order, a queue that closes in between is missed once, and is never counted twice.
  const CallTotals of_closed_queues = generation_->closed_totals();
  const auto positions = generation_->positions();
  meter_.update(positions, of_closed_queues, beat_);
  return pack_positions(generation_->identity.generation, positions);
}

void Heartbeat::send_beat(std::string positions, bool extra) {
  std::optional<TraceBuffer> trace;
  if (is_traced()) {
    trace = generation_->take_trace();
    const double intervals = std::max(1.0, trace->records.size() / kCallsPerInterval);
    next_trace_ = Clock::now() + intervals * generation_->trace_interval;
  }
  connection_.send(pack_beat(positions, meter_, extra, trace ? &*trace : nullptr));
  if (extra) return;
  reported_ = std::move(positions);
  sent_ = Clock::now();
}

void Heartbeat::send_beat_if_due(Clock::time_point now) {
  std::string positions = look();
  const bool failing = generation_ && generation_->ended;  // the verdict may be waiting for a beat
  const bool due = now - sent_ + beat_ > std::min(liveness_ / 4, kOldestBeat);
  if (connection_.can_send() && (due || failing || positions != reported_))
    send_beat(std::move(positions), false);
}

void Heartbeat::run() {
  Clock::time_point looked{}, woke = Clock::now();
  std::vector<pollfd> fds;
  for (Seconds sleep{}; !stopping_;) {
    std::unique_lock lock(mutex_);
    const auto now = Clock::now();
    const Seconds passed = std::min<Seconds>(now - std::exchange(woke, now), sleep + kOversleep);
    const bool asked = connection_.advance(passed);
    if (now - looked >= beat_) {
      looked = now;
      send_beat_if_due(now);
    }
    const bool trace_due = is_traced() && now >= next_trace_ && generation_->has_trace;
    if ((asked || trace_due) && connection_.can_send()) send_beat(look(), true);
    fds.assign({{wakeup_.fd(), POLLIN, 0}});
    sleep = std::min<Seconds>(
        {connection_.awaited(fds), beat_ - (Clock::now() - looked), kLongestSleep});
    if (is_traced()) sleep = std::min(sleep, generation_->trace_interval);
    sleep = std::max(sleep, Seconds());
    lock.unlock();

    poll(fds.data(), fds.size(), static_cast<int>(std::ceil(sleep.count() * 1000)));
    if (fds[0].revents) wakeup_.drain();
  }
}

}  // namespace gangline
