#include "base/waiter.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace gangline {

void Waiter::start(Clock::time_point now, Seconds timeout) {
  started_ = interrupted_ = now;
  timeout_ = timeout;
}

void Waiter::check(Clock::time_point now) {
  if (ended_) throw Fault(Fault::Kind::ended, "the generation has ended");
  if (now - started_ >= timeout_) {
    char text[64];
    std::snprintf(text, sizeof text, "timed out after %g s", timeout_.count());
    throw Fault(Fault::Kind::timeout, text);
  }
  if (now - interrupted_ >= kNap) {
    interrupted_ = now;
    interrupt();
  }
}

void Waiter::nap(std::vector<pollfd>& fds) {
  const auto now = Clock::now();
  check(now);
  napped_ = now;
  const Seconds length = std::min<Seconds>(kNap, timeout_ - (now - started_));
  fds.push_back({wakeup_.fd(), POLLIN, 0});
  poll(fds.data(), fds.size(), static_cast<int>(std::ceil(length.count() * 1000)));
  if (fds.back().revents) wakeup_.drain();
  fds.pop_back();
}

bool Waiter::wait_for(int fd, short events, Seconds timeout) {
  std::vector<pollfd> fds{{fd, events, 0}};
  for (Seconds waited{}; waited < timeout;) {
    const auto before = Clock::now();
    nap(fds);
    if (fds[0].revents) return true;
    waited += std::min<Seconds>(Clock::now() - before, kNap);
  }
  return false;
}

}  // namespace gangline
