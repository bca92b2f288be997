#include "transport/dial.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "transport/rights.hpp"
#include "transport/tls.hpp"

namespace gangline {
namespace {

constexpr Seconds kStreamTimeout{1};  // a link works without it, so it is not worth a long wait
constexpr Seconds kHeadStart{0.25};

[[noreturn]] void fail(int error, const std::string& what) {
  throw std::system_error(error, std::generic_category(), what);
}

Seconds challenge_timeout(const Dial& dial, int stream) {
  return stream ? std::min(dial.liveness, kStreamTimeout) : dial.liveness;
}

void await(const Dial& dial, const Socket& socket, short events, Seconds timeout) {
  std::vector<pollfd> fds{{socket.fd().get(), events, 0}};
  if (!dial.waiter.wait_for(fds, timeout)) fail(ETIMEDOUT, "handshake");
}

uint64_t read_word(const Dial& dial, Socket& socket, Seconds timeout) {
  uint64_t word;
  for (Buffer rest = buffer_of(word); !rest.empty();) {
    if (!socket.has_unread()) await(dial, socket, POLLIN, timeout);
    rest = rest.subspan(socket.receive(std::array{part_of(rest)}));
  }
  return word;
}

Answer shake_hands(const Dial& dial, int stream, Socket& socket, const Fd& segment) {
  const uint64_t challenge = read_word(dial, socket, challenge_timeout(dial, stream));
  const Hello hello = Hello::make(dial.self, dial.queue, dial.to, stream, challenge);
  dial.challenged();
  // A new socket takes it whole.
  checked(send_with_file(socket.fd(), bytes_of(hello), segment.get()), "handshake");
  const Seconds timeout = stream ? challenge_timeout(dial, stream) : Seconds::max();
  if (dial.self.encrypted && !segment) {
    socket.encrypt(Tls::with_key(hello.tls_key(dial.self.secret), true));
  }
  while (const short events = socket.shake_hands()) await(dial, socket, events, timeout);
  const uint64_t word = read_word(dial, socket, timeout);
  for (Answer answer : {Answer::accepted, Answer::crossed, Answer::closed, Answer::exhausted}) {
    if (word == hello.answer(dial.self.secret, answer)) return answer;
  }
  fail(EACCES, "handshake");
}

Dial::Outcome open_shared(const Dial& dial) {
  const Fd segment = make_segment(dial.pipe_capacity);
  auto mapping = map_segment(segment, true);
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t size = dial.peer.socket.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  Socket socket(start_connecting((sockaddr*)&address, offsetof(sockaddr_un, sun_path) + 1 + size));
  const Answer answer = shake_hands(dial, 0, socket, segment);
  if (answer != Answer::accepted) return {answer, nullptr};
  return {answer, shared_link(std::move(socket).release(), std::move(mapping))};
}

// Connections to a peer that race for its challenge.
class Race {
 public:
  explicit Race(const Dial& dial) : dial_(dial) {}

  bool is_empty() const { return sockets_.empty(); }
  int error() const { return error_; }  // of the last that has failed

  bool has_connected() const {
    return std::ranges::any_of(sockets_, [](const Fd& socket) {
      sockaddr_storage address;
      socklen_t size = sizeof address;
      return getpeername(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) == 0;
    });
  }

  void add(const addrinfo& address) {
    try {
      sockets_.push_back(start_connecting(address.ai_addr, address.ai_addrlen));
    } catch (const std::system_error& error) {
      error_ = error.code().value();
    }
  }

  // Returns the winner. It is empty if the time is up, or if a connection has failed.
  Fd wait(Seconds timeout) {
    std::vector<pollfd> fds;
    for (const Fd& socket : sockets_) fds.push_back({socket.get(), POLLIN, 0});
    if (fds.empty() || !dial_.waiter.wait_for(fds, timeout)) return {};
    const size_t ready = std::ranges::find_if(fds, &pollfd::revents) - fds.begin();
    Fd socket = std::move(sockets_[ready]);
    sockets_.erase(sockets_.begin() + ready);
    char byte;
    const ssize_t size = recv(socket.get(), &byte, 1, MSG_PEEK);
    if (size > 0) return socket;
    error_ = size == 0 ? ECONNRESET : errno;
    return {};
  }

 private:
  const Dial& dial_;
  std::vector<Fd> sockets_;
  int error_ = ETIMEDOUT;
};

// A name may have several addresses, of which any may refuse or drop packets. So each gets a head
// start, and then the next joins the race. While none has connected they are all dialled again,
// because the kernel's own tries come ever more rarely, and could miss the end of an outage.
Fd reach(const Dial& dial, const Addresses& addresses, Seconds timeout) {
  Race race(dial);
  const Seconds again = std::max(2 * kHeadStart, timeout / 20);
  const addrinfo* next = addresses.get();
  for (bool first_round = true, timed_out = false; timeout > Seconds();) {
    if (first_round || (timed_out && !race.has_connected())) {
      race.add(*next);
      first_round &= next->ai_next != nullptr;
      next = next->ai_next ? next->ai_next : addresses.get();
    }
    const Seconds wait = std::min(first_round ? kHeadStart : again, timeout);
    const auto began = Clock::now();
    if (Fd socket = race.wait(wait)) return socket;
    if (race.is_empty() && !first_round) fail(race.error(), "connect");
    timed_out = Clock::now() - began >= wait;  // and not cut short by a refusal
    timeout -= timed_out ? wait : Clock::now() - began;
  }
  fail(ETIMEDOUT, "connect");
}

std::pair<Answer, Socket> open_tcp(const Dial& dial, int stream) {
  const Addresses addresses = resolve(dial.peer.address, dial.peer.port);
  try {
    Socket socket(reach(dial, addresses, challenge_timeout(dial, stream)));
    configure_tcp(socket.fd(), dial.liveness);
    const Answer answer = shake_hands(dial, stream, socket, Fd());
    return {answer, answer == Answer::accepted ? std::move(socket) : Socket()};
  } catch (const std::system_error& error) {
    fail(error.code().value(),
         "opening a link to " + dial.peer.address + " port " + std::to_string(dial.peer.port));
  }
}

}  // namespace

Dial::Outcome Dial::open() const {
  try {
    if (pipe_capacity) return open_shared(*this);
  } catch (const std::system_error& error) {
    // TCP cannot help if the peer is silent, and would only hide a lack of descriptors.
    if (error.code().value() == ETIMEDOUT || is_descriptor_limit(error.code().value())) throw;
  }
  auto [answer, socket] = open_tcp(*this, 0);
  return {answer, socket ? tcp_link(std::move(socket)) : nullptr};
}

Socket Dial::open_stream(int number) const {
  try {
    return has_descriptors_to_spare() ? open_tcp(*this, number).second : Socket();
  } catch (const std::system_error&) {
    return {};  // if the peer is really out of reach, the link itself will show that
  }
}

}  // namespace gangline
