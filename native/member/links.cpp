#include "member/links.hpp"

#include <algorithm>
#include <system_error>

namespace gangline {
namespace {

using namespace std::chrono_literals;

// How long an idle call spins, and how long it yields, before it sleeps. A yield on a core that
// nobody else wants comes back at once, so under a CPU quota it costs as much as a spin.
constexpr auto kSpin = 3us, kYield = 1000us, kBriefYield = 50us;

constexpr unsigned kFreeSpins = 32;

// How long a call in a subgroup waits for a peer to dial before it dials itself. A peer that has
// closed the subgroup would never dial, and answering is its only way to say so.
constexpr auto kAwaitDial = 500ms;

// The pipes that one member reads add up to about 2 MiB, however many members share its host.
size_t pipe_capacity(size_t neighbours) {
  return 64 * KiB * std::clamp<size_t>(32 / neighbours, 1, 8);
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

Fault subgroup_closed(int peer, int me) {
  return {Fault::Kind::closed,
          "rank " + std::to_string(peer) + " has closed or dropped a subgroup, and rank " +
              std::to_string(me) + " is in a call on it that needs that member",
          peer};
}

}  // namespace

Links::Links(Generation& generation, uint64_t queue, const Members& members, Waiter& waiter)
    : traffic{generation.identity.rank, {}},
      generation_(generation),
      queue_(queue),
      members_(members),
      waiter_(waiter),
      by_rank_(members.size()) {}

void Links::await_peers() {
  if (layout_) return;
  for (std::vector<pollfd> nothing; !generation_.connected();) waiter_.nap(nothing);
  std::vector<const Peer*> peers;
  for (int rank : members_.ranks) peers.push_back(&generation_.peer(rank));
  layout_.emplace(peers, members_.me);
  traffic.shares_core = generation_.sharers() > 1;
}

Channel& Links::add_channel(int rank) {
  std::lock_guard lock(mutex_);
  channels_.push_back(std::make_unique<Channel>(traffic, members_.ranks[rank]));
  return *(by_rank_[rank] = channels_.back().get());
}

Dial Links::dial_to(int peer, size_t capacity, std::function<void()> challenged) {
  waiter_.before_wait();
  return {generation_.identity, queue_,    peer, generation_.peer(peer), capacity, waiter_,
          generation_.liveness, challenged};
}

void Links::add_streams() {
  const int here = generation_.peer(traffic.rank).machine;
  for (Channel* channel : std::exchange(traffic.narrow, {})) {
    if (generation_.peer(channel->peer).machine == here) continue;
    for (int number = 1; number < generation_.streams() && channel->link; ++number) {
      Socket socket = dial_to(channel->peer).open_stream(number);
      if (!socket) break;
      channel->link->add_stream(true, number, std::move(socket));
    }
  }
}

void Links::withdraw() {
  for (auto& channel : channels_) {
    if (channel->link) channel->link->withdraw();
  }
}

// The handshake counts as one byte each way, so that the coordinator sees a link that is cut in the
// middle of it as it sees any other.
void Links::open(Channel& channel) {
  channel.dialled = true;
  if (!generation_.begin_dial(queue_, channel.peer)) return;
  const int host = generation_.peer(channel.peer).host;
  auto beside = [&](int rank) { return generation_.peer(rank).host == host; };
  const size_t capacity =
      beside(traffic.rank) ? pipe_capacity(std::ranges::count_if(members_.ranks, beside) - 1) : 0;
  Dial::Outcome outcome{Answer::crossed, nullptr};
  try {
    outcome = dial_to(channel.peer, capacity, [&] {
                channel.sent = 1;
                channel.await(kBytes);
                set_asleep(std::array{&channel});
              }).open();
  } catch (const std::system_error& error) {
    if (is_descriptor_limit(error.code().value())) throw;
    if (!generation_.was_dialled_by(queue_, channel.peer)) {
      throw Fault(Fault::Kind::link, error.what(), channel.peer);
    }
  }
  set_awake();
  traffic.moved = true;
  if (outcome.link) {
    channel.link = std::move(outcome.link);
    channel.received = 1;
  } else if (generation_.was_dialled_by(queue_, channel.peer)) {
    // Whatever has become of the peer since, its own link holds what it sent.
  } else if (outcome.answer == Answer::closed) {
    throw subgroup_closed(channel.peer, traffic.rank);
  } else if (outcome.answer == Answer::exhausted) {
    throw Fault(Fault::Kind::exhausted,
                "could not open a link to rank " + std::to_string(channel.peer) +
                    ", which has reached its limit on open file descriptors" + kLimitAdvice);
  }
}

Fault Links::explain_broken_link(const Fault& broken) {
  try {
    if (members_.subgroup && dial_to(broken.peer).open().answer == Answer::closed) {
      return subgroup_closed(broken.peer, traffic.rank);
    }
  } catch (const std::runtime_error&) {
    // The peer is out of reach, or the call's time is up, so the broken link stands.
  }
  return broken;
}

void Links::collect() {
  delivery_ = false;
  for (Delivery& delivery : generation_.collect(queue_)) {
    const auto found = std::ranges::find(members_.ranks, delivery.from);
    if (found == members_.ranks.end()) continue;
    Channel& opened = channel(found - members_.ranks.begin());
    if (delivery.stream) {
      if (opened.link) opened.link->add_stream(false, delivery.stream, std::move(delivery.socket));
    } else if (!opened.received) {
      // A second link would be a peer's question whether the subgroup is open, and carry nothing.
      opened.link = std::move(delivery.link);
      opened.sent = opened.received = 1;
    }
  }
}

void Links::begin_step() {
  if (delivery_.load(std::memory_order_relaxed)) collect();
  if (!traffic.narrow.empty()) add_streams();
  for (Channel* channel : traffic.blocked) channel->blocked_on = 0;
  traffic.blocked.clear();
  traffic.moved = false;
}

void Links::rest(Pace& pace) {
  // With nothing blocked, the step went through a nested `drive`, or did local work.
  if (traffic.moved || traffic.blocked.empty()) {
    if (std::exchange(pace.slept, false)) set_awake();
    pace.idle_since = {};
    if (++pace.steps % 16 == 0) waiter_.check(Clock::now());
    return;
  }
  // Most waits are over before it pays to read the clock.
  const bool may_spin = generation_.sharers() == 1 && !generation_.throttled();
  if (may_spin && pace.idle_since == Clock::time_point() && ++pace.spins % kFreeSpins) return;
  waiter_.before_wait();
  const auto now = Clock::now();
  if (pace.idle_since == Clock::time_point()) pace.idle_since = now;
  const auto idle = now - pace.idle_since;
  if (idle < kSpin && may_spin) return relax();
  if (idle > (background || generation_.throttled() ? kBriefYield : kYield) ||
      !backoff_.yield(now, generation_.sharers())) {
    pace.slept = true;
    sleep(idle);
  }
  if (const auto length = Clock::now() - pace.idle_since; length > silence_length()) {
    silence_from_ = pace.idle_since;
    silence_length_.store(length, std::memory_order_relaxed);
  }
}

void Links::sleep(Clock::duration idle) {
  const std::vector<Channel*> blocked = traffic.blocked;
  if (members_.subgroup && idle > kAwaitDial) {
    for (Channel* channel : blocked) {
      if (channel->blocked_on & kBytes && channel->peer != traffic.rank) dial(*channel);
    }
    if (traffic.moved) return;
  }
  set_asleep(blocked);
  std::vector<pollfd> fds(2 * blocked.size(), {-1, 0, 0});
  auto entries = [&](size_t i) { return PollEntries(&fds[2 * i], 2); };
  bool nothing_new = true;
  for (size_t i = 0; i < blocked.size(); ++i) {
    const uint8_t wants = blocked[i]->blocked_on;
    if (Link* link = blocked[i]->link.get()) {
      nothing_new &=
          link->before_sleep((wants & kRoom) | (wants & ~kRoom ? kBytes : 0), entries(i));
    }
  }
  nothing_new ? waiter_.nap(fds) : waiter_.check(Clock::now());
  for (size_t i = 0; i < blocked.size(); ++i) {
    if (Link* link = blocked[i]->link.get()) link->after_sleep(entries(i));
  }
}

// The counts are recorded together with what the call wants. If the heartbeat paired old wants with
// newer counts, the coordinator would conclude that the call waits for bytes that were never sent.
void Links::set_asleep(std::span<Channel* const> blocked) {
  std::lock_guard lock(mutex_);
  for (auto& channel : channels_) channel->asleep.wants = 0;
  for (Channel* channel : blocked) {
    channel->asleep = {channel->peer, channel->sent, channel->received, channel->blocked_on};
  }
}

std::vector<Flow> Links::flows(bool waiting) {
  std::lock_guard lock(mutex_);
  std::vector<Flow> flows;
  for (auto& channel : channels_) {
    if (waiting && channel->asleep.wants) {
      flows.push_back(channel->asleep);
    } else if (channel->received) {  // a dialler that waits for the GIL is no broken link
      flows.push_back({channel->peer, channel->sent, channel->received, 0});
    } else {
      continue;
    }
    flows.back().carried = {channel->carried_bytes, channel->carried_busy};
  }
  return flows;
}

}  // namespace gangline
