#include "transport/dial.hpp"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>
#include <system_error>

namespace gangline {
namespace {

[[noreturn]] void fail(int error, const std::string& what) {
  throw std::system_error(error, std::generic_category(), what);
}

Fd start_connecting(const sockaddr* address, socklen_t size) {
  Fd fd(
      checked(socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket"));
  if (connect(fd.get(), address, size) < 0 && errno != EINPROGRESS) fail(errno, "connect");
  return fd;
}

uint64_t read_word(const Fd& fd, Waiter& waiter, Seconds timeout = Seconds::max()) {
  uint64_t word;
  for (Buffer rest = buffer_of(word); !rest.empty();) {
    if (!waiter.wait_for(fd.get(), POLLIN, timeout)) fail(ETIMEDOUT, "connect");
    const int size = checked(recv(fd.get(), rest.data(), rest.size(), 0), "connect");
    if (size == 0) fail(ECONNRESET, "handshake");
    rest = rest.subspan(size);
  }
  return word;
}

Answer shake_hands(const Dial& dial, const Fd& fd, const Fd& segment) {
  Hello hello =
      Hello::make(dial.self, dial.queue, dial.to, read_word(fd, dial.waiter, dial.timeout));
  dial.challenged();
  iovec part{&hello, sizeof hello};
  alignas(cmsghdr) char rights[CMSG_SPACE(sizeof(int))]{};
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  if (segment) {
    message.msg_control = rights;
    message.msg_controllen = sizeof rights;
    cmsghdr* control = CMSG_FIRSTHDR(&message);
    control->cmsg_len = CMSG_LEN(sizeof(int));
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    const int number = segment.get();
    std::memcpy(CMSG_DATA(control), &number, sizeof number);
  }
  checked(sendmsg(fd.get(), &message, MSG_NOSIGNAL), "handshake");  // a new socket takes it whole
  const uint64_t word = read_word(fd, dial.waiter);
  for (Answer answer : {Answer::accepted, Answer::crossed, Answer::closed, Answer::exhausted}) {
    if (word == hello.answer(dial.self.secret, answer)) return answer;
  }
  fail(EACCES, "handshake");
}

Dial::Outcome open_shared(const Dial& dial) {
  const Fd segment = make_segment(dial.pipe_capacity);
  auto mapping = map_segment(segment);
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t size = dial.peer.socket.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  Fd fd = start_connecting((sockaddr*)&address, offsetof(sockaddr_un, sun_path) + 1 + size);
  const Answer answer = shake_hands(dial, fd, segment);
  if (answer != Answer::accepted) return {answer, nullptr};
  return {answer, shared_link(std::move(fd), std::move(mapping), true)};
}

Dial::Outcome open_tcp(const Dial& dial) {
  const std::string port = std::to_string(dial.peer.port);
  addrinfo hints{}, *found;
  hints.ai_socktype = SOCK_STREAM;
  if (int error = getaddrinfo(dial.peer.address.c_str(), port.c_str(), &hints, &found)) {
    fail(error == EAI_SYSTEM ? errno : EHOSTUNREACH,
         dial.peer.address + ": " + gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  try {
    Fd fd = start_connecting(found->ai_addr, found->ai_addrlen);
    const Answer answer = shake_hands(dial, fd, Fd());
    return {answer, answer == Answer::accepted ? tcp_link(std::move(fd)) : nullptr};
  } catch (const std::system_error& error) {
    fail(error.code().value(), "opening a link to " + dial.peer.address + " port " + port);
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
  return open_tcp(*this);
}

}  // namespace gangline
