#include "member/communicator.hpp"

#include <algorithm>
#include <system_error>

#include "member/generation.hpp"

namespace gangline {
namespace {

using namespace std::chrono_literals;

// An idle call spins, then offers its core to others, then sleeps. One that runs beside the
// program's own computation gives up much sooner.
constexpr auto kSpin = 10us, kYield = 1000us, kBackgroundYield = 50us;

// The pipes that one member reads add up to about 2 MiB, however many share its host.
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

}  // namespace

Communicator::Communicator(Generation& parent, uint64_t lane, std::vector<int> ranks)
    : generation(parent),
      id(lane),
      members(std::move(ranks)),
      me(std::ranges::find(members, parent.identity.rank) - members.begin()),
      size(members.size()),
      by_seat_(size) {
  traffic_.rank = parent.identity.rank;
  if (!parent.ended) waiter_.emplace(parent.ended);
}

uint64_t Communicator::take_number() {
  if (generation.origin.forked()) {
    throw std::logic_error("a forked child cannot use its parent's group");
  }
  generation.note_caller();
  return ++issued_;
}

void Communicator::skip(uint64_t number) {
  std::lock_guard lock(mutex_);
  skipped_.insert(number);
  pass_turn();
}

void Communicator::pass_turn() {
  while (!skipped_.empty() && skipped_.erase(finished_ + 1)) ++finished_;
  turn_.notify_all();
}

void Communicator::await_turn(uint64_t number, Seconds timeout,
                              std::unique_lock<std::mutex>& lock) {
  for (Seconds waited{}; !generation.ended && finished_ + 1 != number;) {
    if (runner_ == std::this_thread::get_id()) {
      throw std::logic_error("a signal handler cannot make a call while its thread is in one");
    }
    if (turn_.wait_for(lock, Waiter::kNap) == std::cv_status::timeout) {
      if ((waited += Waiter::kNap) >= timeout) {
        throw Fault(Fault::Kind::timeout, "timed out behind an earlier call, which is");
      }
      lock.unlock();
      Waiter::interrupt();
      lock.lock();
    }
  }
  if (generation.ended) throw Fault(Fault::Kind::ended, "the generation has ended");
}

void Communicator::enter(uint64_t number, Signature signature, Seconds timeout, bool blocking) {
  std::unique_lock lock(mutex_);
  await_turn(number, timeout, lock);
  signature.call = number;
  traffic_.signature = signature;
  runner_ = std::this_thread::get_id();
  blocking_ = blocking;
  entered_ = Clock::now();
  waiter_->start(entered_, timeout);
}

void Communicator::leave(bool succeeded) {
  if (!succeeded) generation.end();
  std::lock_guard lock(mutex_);
  runner_ = {};
  if (succeeded) succeeded_ = ++finished_;
  if (closed_) release();
  pass_turn();
}

void Communicator::post(std::packaged_task<void()> job) {
  std::unique_lock lock(mutex_);
  if (generation.ended) {
    lock.unlock();
    return job();  // it fails at once
  }
  if (!worker_) worker_ = std::make_unique<Worker>();
  worker_->post(std::move(job));
}

const Layout& Communicator::layout() {
  if (!layout_) {
    std::vector<const Peer*> peers;
    for (int rank : members) peers.push_back(&generation.peer(rank));
    layout_.emplace(peers, me);
  }
  return *layout_;
}

Channel& Communicator::channel(int seat) {
  if (!by_seat_.at(seat)) {
    {
      std::lock_guard lock(mutex_);
      channels_.push_back(std::make_unique<Channel>(traffic_, members[seat]));
    }
    by_seat_[seat] = channels_.back().get();
    open(*by_seat_[seat], me < seat);
  }
  return *by_seat_[seat];
}

// The handshake counts as one byte each way, so that the coordinator sees a cut in the middle of it
// as it sees any other.
void Communicator::open(Channel& channel, bool dial) {
  if (dial) {
    const Peer& peer = generation.peer(channel.peer);
    auto beside = [&](int rank) { return generation.peer(rank).host == peer.host; };
    const size_t capacity =
        beside(traffic_.rank) ? pipe_capacity(std::ranges::count_if(members, beside) - 1) : 0;
    auto challenged = [&] { channel.sent = 1, channel.sleeps_on = kBytes; };
    try {
      channel.link = Dial{generation.identity, id,        channel.peer, peer, capacity, *waiter_,
                          generation.liveness, challenged}
                         .open();
    } catch (const std::system_error& error) {
      throw Fault(Fault::Kind::link, error.what(), channel.peer);
    }
  } else {
    channel.sleeps_on = kBytes;
    std::vector<pollfd> nothing;
    while (!(channel.link = generation.claim(id, channel.peer))) waiter_->nap(nothing);
  }
  channel.sent = channel.received = 1;
  channel.sleeps_on = 0;
}

void Communicator::begin_step() {
  for (Channel* channel : traffic_.blocked) channel->blocked_on = 0;
  traffic_.blocked.clear();
  traffic_.moved = false;
}

void Communicator::rest(Pace& pace) {
  // With nothing blocked, the step went through a nested `drive`, or did local work.
  if (traffic_.moved || traffic_.blocked.empty()) {
    if (std::exchange(pace.slept, false)) set_awake();
    pace.idle_since = {};
    if (++pace.steps % 16 == 0) check();
    return;
  }
  const auto now = Clock::now();
  if (pace.idle_since == Clock::time_point()) pace.idle_since = now;
  const auto idle = now - pace.idle_since;
  if (idle < kSpin && generation.sharers() == 1) {
    relax();
  } else if (idle > (blocking_ ? kYield : kBackgroundYield) ||
             !backoff_.yield(now, generation.sharers())) {
    pace.slept = true;
    sleep();
  }
}

void Communicator::sleep() {
  set_awake();  // an outer `drive` may have slept on other channels
  const auto& blocked = traffic_.blocked;
  std::vector<pollfd> fds(blocked.size());
  bool idle = true;
  for (size_t i = 0; i < blocked.size(); ++i) {
    blocked[i]->sleeps_on = blocked[i]->blocked_on;
    idle &= blocked[i]->link->before_sleep(blocked[i]->blocked_on, fds[i]);
  }
  idle ? waiter_->nap(fds) : check();
  for (size_t i = 0; i < blocked.size(); ++i) blocked[i]->link->after_sleep(fds[i]);
}

void Communicator::set_awake() {
  for (auto& channel : channels_) channel->sleeps_on = 0;
}

Position Communicator::position() {
  std::lock_guard lock(mutex_);
  const auto now = Clock::now();
  Position position{id, succeeded_, traffic_.signature, Position::State::done, false, {}, {}};
  const bool running = runner_ != std::thread::id();
  if (running) {
    position.state = on_device_ ? Position::State::device : Position::State::running;
    position.blocking = blocking_;
    position.elapsed = now - entered_;
  }
  // A call that is held up in a signal handler, or for the GIL, is not waiting for its peers.
  const bool waiting = running && !on_device_ && waiter_->napping(now);
  for (auto& channel : channels_) {
    position.flows.push_back({channel->peer, channel->sent, channel->received,
                              waiting ? channel->sleeps_on.load() : uint8_t{0}});
  }
  return position;
}

void Communicator::wake() {
  std::lock_guard lock(mutex_);
  if (waiter_) waiter_->wake();
  turn_.notify_all();
}

void Communicator::close() {
  std::unique_ptr<Worker> worker;  // joined after the lock is let go
  std::lock_guard lock(mutex_);
  worker = std::move(worker_);
  closed_ = true;
  if (runner_ == std::thread::id()) release();
}

void Communicator::release() {
  channels_.clear();
  scratch_ = {};
  waiter_.reset();
}

}  // namespace gangline
