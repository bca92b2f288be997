#include "transport/socket.hpp"

#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "transport/tls.hpp"

namespace gangline {
namespace {

msghdr message_of(IoVectors parts) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return message;
}

size_t moved(ssize_t result) {
  if (result >= 0) return result;
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw std::system_error(errno, std::generic_category());
}

}  // namespace

Socket::Socket() = default;
Socket::Socket(Fd fd) : fd_(std::move(fd)) {}
Socket::Socket(Socket&&) noexcept = default;
Socket& Socket::operator=(Socket&&) noexcept = default;
Socket::~Socket() = default;

void Socket::encrypt(std::unique_ptr<Tls> tls) { tls_ = std::move(tls); }

short Socket::shake_hands() { return tls_ ? tls_->shake_hands(fd_) : 0; }

size_t Socket::send(IoVectors parts) {
  return tls_ ? tls_->send(fd_, parts) : send_clear(fd_, parts);
}

size_t Socket::receive(IoVectors parts) {
  return tls_ ? tls_->receive(fd_, parts) : receive_clear(fd_, parts);
}

bool Socket::is_sending() const { return tls_ && tls_->is_sending(); }

bool Socket::has_unread() const { return tls_ && tls_->has_unread(); }

size_t send_clear(const Fd& fd, IoVectors parts) {
  const msghdr message = message_of(parts);
  return moved(sendmsg(fd.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

size_t receive_clear(const Fd& fd, IoVectors parts) {
  msghdr message = message_of(parts);
  const ssize_t result = recvmsg(fd.get(), &message, MSG_DONTWAIT);
  if (result == 0) throw std::system_error(ECONNRESET, std::generic_category());
  return moved(result);
}

Addresses resolve(const std::string& host, int port) {
  addrinfo hints{}, *found;
  hints.ai_socktype = SOCK_STREAM;
  if (int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw std::system_error(error == EAI_SYSTEM ? errno : EHOSTUNREACH, std::generic_category(),
                            host + ": " + gai_strerror(error));
  }
  return {found, freeaddrinfo};
}

Fd start_connecting(const sockaddr* address, socklen_t size) {
  Fd fd(
      checked(socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket"));
  if (connect(fd.get(), address, size) < 0 && errno != EINPROGRESS) checked(-1, "connect");
  return fd;
}

void set_tcp_option(const Fd& fd, int option, int value) {
  setsockopt(fd.get(), IPPROTO_TCP, option, &value, sizeof value);
}

}  // namespace gangline
