#include "transport/acceptor.hpp"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "base/thread.hpp"
#include "transport/rights.hpp"
#include "transport/tls.hpp"

namespace gangline {
namespace {

constexpr size_t kMostDiallers = 512;  // unfinished handshakes; past this, the oldest is dropped

constexpr std::chrono::milliseconds kLongestSleep{250};  // while a handshake is unfinished

// A new socket has room for it, so this fails only if the connection is broken.
bool send_word(Socket& socket, uint64_t word) {
  try {
    return socket.send(std::array{part_of(bytes_of(word))}) == sizeof word;
  } catch (const std::system_error&) {
    return false;
  }
}

Fd any_descriptor() { return Fd(eventfd(0, EFD_CLOEXEC)); }

}  // namespace

Acceptor::Acceptor(std::vector<Fd> listeners, Seconds liveness, Seconds timeout)
    : listeners_(std::move(listeners)),
      liveness_(liveness),
      timeout_(timeout),
      spare_(any_descriptor()),
      thread_(start_thread("gangline-accept", [this] { run(); })) {}

Acceptor::~Acceptor() {
  stopping_ = true;
  wakeup_.signal();
  thread_.join();
}

void Acceptor::admit(const Identity& identity, std::shared_ptr<LinkReceiver> receiver) {
  std::lock_guard lock(mutex_);
  identity_ = identity;
  receiver_ = std::move(receiver);
  wakeup_.signal();
}

void Acceptor::expect() {
  std::lock_guard lock(mutex_);
  receiver_ = nullptr;
}

void Acceptor::run() {
  while (!stopping_) {
    std::vector<pollfd> fds;
    for (const Dialler& dialler : diallers_) {
      fds.push_back({dialler.socket.fd().get(), dialler.awaited, 0});
    }
    for (const Fd& listener : listeners_) fds.push_back({listener.get(), POLLIN, 0});
    fds.push_back({wakeup_.fd(), POLLIN, 0});
    const auto before = Clock::now();
    poll(fds.data(), fds.size(), diallers_.empty() ? -1 : kLongestSleep.count());
    const Seconds passed = std::min<Seconds>(Clock::now() - before, kLongestSleep);
    wakeup_.drain();

    auto entry = fds.begin();
    diallers_.remove_if([&](Dialler& dialler) {
      const bool ready = (entry++)->revents, waiting = dialler.awaited == POLLRDHUP;
      if (ready && waiting) return true;  // it has hung up
      if (ready && dialler.heard < sizeof(Hello) && !read_hello(dialler)) return true;
      if ((ready || waiting) && dialler.heard == sizeof(Hello) && advance(dialler)) return true;
      return dialler.awaited != POLLRDHUP && (dialler.age += passed) > timeout_;
    });
    if (!spare_) spare_ = any_descriptor();
    for (const Fd& listener : listeners_) {
      if ((entry++)->revents) accept_from(listener);
    }
  }
}

void Acceptor::accept_from(const Fd& listener) {
  auto accept = [&] {
    return Socket(Fd(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)));
  };
  Socket socket = accept();
  const bool exhausted = !socket && is_descriptor_limit(errno);
  if (exhausted) {
    spare_ = Fd();
    socket = accept();
    if (!socket) poll(nullptr, 0, 50);  // the listener stays ready, so do not spin on it
  }
  const uint64_t challenge = random_word();
  if (!socket || !send_word(socket, challenge)) return;
  configure_tcp(socket.fd(), liveness_);  // a Unix socket ignores this
  if (diallers_.size() == kMostDiallers) diallers_.pop_front();
  diallers_.push_back({std::move(socket), challenge, exhausted});
}

// Reads more of the Hello. Returns false for a dialler that has hung up or is no member.
bool Acceptor::read_hello(Dialler& dialler) {
  const Buffer rest = buffer_of(dialler.hello).subspan(dialler.heard);
  Received received = receive_with_file(dialler.socket.fd(), rest);
  if (received.size <= 0) return received.size < 0 && errno == EAGAIN;
  if (received.file) dialler.segment = std::move(received.file);
  dialler.shares_memory |= dialler.segment || received.dropped;
  dialler.heard += received.size;
  if (received.dropped) {
    // The kernel has dropped the segment. Unless that was for the limit, the dialler tries TCP.
    if (any_descriptor()) return false;
    dialler.exhausted = true;
  }
  return dialler.hello.magic == Hello::kMagic;
}

// Goes on with a dialler whose Hello is complete. Returns true once it is answered or dropped.
bool Acceptor::advance(Dialler& dialler) {
  std::lock_guard lock(mutex_);
  dialler.awaited = POLLRDHUP;
  if (!receiver_) return false;
  if (!dialler.hello.is_for(identity_, dialler.challenge)) return true;
  try {
    if (identity_.encrypted && !dialler.shares_memory && !dialler.socket.is_encrypted()) {
      dialler.socket.encrypt(Tls::with_key(dialler.hello.tls_key(identity_.secret), false));
    }
    if ((dialler.awaited = dialler.socket.shake_hands())) return false;
    answer(dialler);
  } catch (const std::system_error&) {
    // TLS has failed, or the segment cannot be mapped here. The dialler sees the socket close, and
    // in the second case it tries TCP.
  }
  return true;
}

void Acceptor::answer(Dialler& dialler) {
  const Hello& hello = dialler.hello;
  if (hello.stream) {
    const bool accepted =
        !dialler.exhausted && hello.stream < kMostStreams && has_descriptors_to_spare();
    send_word(dialler.socket,
              hello.answer(identity_.secret, accepted ? Answer::accepted : Answer::exhausted));
    if (accepted) {
      receiver_->deliver(hello.queue,
                         {hello.from, nullptr, int(hello.stream), std::move(dialler.socket)});
    }
    return;
  }
  auto mapping = dialler.segment ? map_segment(dialler.segment, false) : nullptr;
  const Answer answer =
      dialler.exhausted ? Answer::exhausted : receiver_->consider(hello.queue, hello.from);
  // If the answer cannot be sent, the link is broken, and its first use will show that.
  send_word(dialler.socket, hello.answer(identity_.secret, answer));
  if (answer != Answer::accepted) return;
  auto link = mapping ? shared_link(std::move(dialler.socket).release(), std::move(mapping))
                      : tcp_link(std::move(dialler.socket));
  receiver_->deliver(hello.queue, {hello.from, std::move(link), 0, Socket()});
}

}  // namespace gangline
