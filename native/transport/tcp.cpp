// A link over one non-blocking TCP connection.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "transport/link.hpp"

namespace gangline {
namespace {

constexpr size_t kPeekSize = 256 * KiB;  // small enough to stay in cache until it is reduced

// A short read takes this much, so that a header and the small array behind it cost one system
// call.
constexpr size_t kReadAhead = 17 * KiB;

size_t moved(ssize_t result) {
  if (result >= 0) return result;
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw std::system_error(errno, std::generic_category());
}

bool is_local(const Fd& socket) {
  sockaddr_in6 here{}, there{};  // an IPv4 address has its port in the same place
  socklen_t size = sizeof here;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&here), &size);
  getpeername(socket.get(), reinterpret_cast<sockaddr*>(&there), &size);
  here.sin6_port = there.sin6_port;
  return std::memcmp(&here, &there, sizeof here) == 0;
}

class TcpLink final : public Link {
 public:
  explicit TcpLink(Fd socket) : socket_(std::move(socket)) {
    const int on = 1;
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (!is_local(socket_)) return;
    // Within a machine there is no congestion and no delay. Pacing packets only costs, and buffers
    // that grow as they please soon outgrow the cache.
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    const int size = 512 * KiB;
    for (int buffer : {SO_SNDBUF, SO_RCVBUF}) {
      setsockopt(socket_.get(), SOL_SOCKET, buffer, &size, sizeof size);
    }
  }

  size_t send(Bytes head, Bytes body) override {
    Message message(head, body);
    return moved(sendmsg(socket_.get(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL));
  }

  size_t receive(Buffer head, Buffer body) override {
    const size_t wanted = head.size() + body.size();
    if (held_.empty()) {
      if (wanted >= kReadAhead) return read(head, body);
      fill(kReadAhead);
    }
    const Bytes arrived = held_.first(std::min(wanted, held_.size()));
    const size_t of_head = std::min(arrived.size(), head.size());
    std::ranges::copy(arrived.first(of_head), head.data());
    std::ranges::copy(arrived.subspan(of_head), body.data());
    consume(arrived.size());
    return arrived.size();
  }

  Bytes peek(size_t most) override {
    most = std::min(most, kPeekSize);
    if (held_.size() < most) fill(most);
    return held_.first(std::min(most, held_.size()));
  }

  void consume(size_t size) override { held_ = held_.subspan(size); }

  bool before_sleep(uint8_t wants, pollfd& entry) override {
    const short events = (wants & kBytes ? POLLIN : 0) | (wants & kRoom ? POLLOUT : 0);
    entry = {socket_.get(), events, 0};
    return true;
  }

 private:
  size_t read(Buffer head, Buffer body) {
    Message message(head, body);
    const ssize_t result = recvmsg(socket_.get(), &message.header, MSG_DONTWAIT);
    if (result == 0) throw std::system_error(ECONNRESET, std::generic_category());
    return moved(result);
  }

  // Reads until the window holds `size` bytes at most.
  void fill(size_t size) {
    std::byte* window = window_.get();
    if (!held_.empty()) std::memmove(window, held_.data(), held_.size());
    held_ = {window, held_.size()};
    held_ = {window, held_.size() + read({}, {window + held_.size(), size - held_.size()})};
  }

  struct Message {
    Message(Bytes head, Bytes body)
        : parts{{const_cast<std::byte*>(head.data()), head.size()},
                {const_cast<std::byte*>(body.data()), body.size()}} {
      header.msg_iov = parts + head.empty();
      header.msg_iovlen = 2 - head.empty();
    }
    iovec parts[2];
    msghdr header{};
  };

  Fd socket_;
  const std::unique_ptr<std::byte[]> window_ =
      std::make_unique_for_overwrite<std::byte[]>(kPeekSize);
  Bytes held_;  // the part of the window that has been read and not yet consumed
};

}  // namespace

std::unique_ptr<Link> tcp_link(Fd socket) { return std::make_unique<TcpLink>(std::move(socket)); }

}  // namespace gangline
