#include "transport/acceptor.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/thread.hpp"

namespace gangline {
namespace {

constexpr size_t kMostCallers = 512;  // past this, the oldest is dropped

bool send_word(const Fd& socket, uint64_t word) {
  return send(socket.get(), &word, sizeof word, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof word;
}

}  // namespace

Acceptor::Acceptor(std::vector<Fd> listeners, Seconds timeout)
    : listeners_(std::move(listeners)),
      timeout_(timeout),
      thread_(start_thread("gangline-accept", [this] { run(); })) {}

Acceptor::~Acceptor() {
  stopping_ = true;
  wakeup_.signal();
  thread_.join();
}

void Acceptor::admit(const Identity& identity, Deliver deliver) {
  std::lock_guard lock(mutex_);
  identity_ = identity;
  deliver_ = std::move(deliver);
  wakeup_.signal();
}

void Acceptor::expect() {
  std::lock_guard lock(mutex_);
  identity_.reset();
  deliver_ = nullptr;
}

void Acceptor::run() {
  while (!stopping_) {
    std::vector<pollfd> fds;
    for (const Caller& caller : callers_) fds.push_back({caller.socket.get(), POLLIN, 0});
    for (const Fd& listener : listeners_) fds.push_back({listener.get(), POLLIN, 0});
    fds.push_back({wakeup_.fd(), POLLIN, 0});
    poll(fds.data(), fds.size(), callers_.empty() ? -1 : 250);
    wakeup_.drain();

    auto entry = fds.begin();
    callers_.remove_if([&](Caller& caller) {
      if ((entry++)->revents && !listen_to(caller)) return true;
      if (caller.heard == sizeof(Hello)) return settle(caller);
      return Clock::now() - caller.arrived > timeout_;
    });
    for (const Fd& listener : listeners_) {
      if ((entry++)->revents) greet(listener);
    }
  }
}

void Acceptor::greet(const Fd& listener) {
  Fd socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket) {
    if (errno == EMFILE || errno == ENFILE) poll(nullptr, 0, 50);  // it stays ready: do not spin
    return;
  }
  const uint64_t challenge = random_word();
  if (!send_word(socket, challenge)) return;
  if (callers_.size() == kMostCallers) callers_.pop_front();
  callers_.push_back({std::move(socket), Fd(), challenge, Clock::now()});
}

// Reads more of the Hello. Returns false for a caller that has hung up or is no member.
bool Acceptor::listen_to(Caller& caller) {
  const Buffer rest = buffer_of(caller.hello).subspan(caller.heard);
  if (rest.empty()) return false;  // a member says nothing more until it is answered
  iovec part{rest.data(), rest.size()};
  alignas(cmsghdr) char rights[CMSG_SPACE(sizeof(int))];
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  message.msg_control = rights;
  message.msg_controllen = CMSG_LEN(sizeof(int));  // room for exactly one
  const ssize_t size = recvmsg(caller.socket.get(), &message, MSG_CMSG_CLOEXEC);
  if (size <= 0) return size < 0 && errno == EAGAIN;
  if (const cmsghdr* control = CMSG_FIRSTHDR(&message);
      control && control->cmsg_type == SCM_RIGHTS) {
    int number;
    std::memcpy(&number, CMSG_DATA(control), sizeof number);
    caller.segment = Fd(number);
  }
  caller.heard += size;
  return !(message.msg_flags & MSG_CTRUNC) && caller.hello.magic == Hello::kMagic;
}

// Lets in or drops a caller that has said Hello. Returns false if it has to wait.
bool Acceptor::settle(Caller& caller) {
  std::lock_guard lock(mutex_);
  if (!identity_) return false;
  if (!caller.hello.is_for(*identity_, caller.challenge)) return true;
  try {
    auto mapping = caller.segment ? map_segment(caller.segment) : nullptr;
    if (!send_word(caller.socket, caller.hello.answer(identity_->secret))) return true;
    deliver_(caller.hello.lane, caller.hello.from,
             mapping ? shared_link(std::move(caller.socket), std::move(mapping), false)
                     : tcp_link(std::move(caller.socket)));
  } catch (const std::system_error&) {
    // The segment cannot be mapped here. Dropped, the caller comes back over TCP.
  }
  return true;
}

}  // namespace gangline
