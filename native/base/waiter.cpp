#include "base/waiter.hpp"

#include <algorithm>
#include <cmath>

namespace gangline {

void Waiter::check(Clock::time_point now) {
  before_wait();
  if (ended_) throw generation_ended();
  // Checks are about kNap apart, so a much longer gap means that the process was stopped.
  const bool was_stopped = interrupted_ != Clock::time_point() && now - interrupted_ > 10 * kNap;
  if (was_stopped) stopped_ += now - interrupted_;
  if (was_stopped || now >= deadline_) deadline_ = overdue_(now);
  if (now - interrupted_ >= kNap) {
    interrupt();
    interrupted_ = Clock::now();  // a wait for the GIL or for a slow handler is not a stop
  }
}

void Waiter::nap(std::vector<pollfd>& fds) {
  const auto now = Clock::now();
  check(now);
  napped_ = now;
  const Seconds length = std::min<Seconds>(kNap, deadline_ - now);
  fds.push_back({wakeup_.fd(), POLLIN, 0});
  poll(fds.data(), fds.size(), static_cast<int>(std::ceil(length.count() * 1000)));
  if (fds.back().revents) wakeup_.drain();
  fds.pop_back();
}

bool Waiter::wait_for(std::vector<pollfd>& fds, Seconds timeout) {
  for (Seconds waited{}; waited < timeout;) {
    const auto before = Clock::now();
    nap(fds);
    if (std::ranges::any_of(fds, &pollfd::revents)) return true;
    waited += std::min<Seconds>(Clock::now() - before, kNap);
  }
  return false;
}

}  // namespace gangline
