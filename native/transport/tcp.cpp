// A link over non-blocking TCP connections.
//
// A link starts with one connection. Clouds cap the rate of each, so a member that has much to send
// opens more, which are called *streams* and carry only its own direction. Each direction is cut
// into *stripes*, and a byte after each stripe names the stream that carries the next. So the
// sender alone decides, and it can add streams at any time.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "transport/link.hpp"

namespace gangline {
namespace {

constexpr size_t kPeekSize = 256 * KiB;  // small enough to stay in cache until it is reduced

// A short read takes this much, so that a header and the small array behind it cost one system
// call.
constexpr size_t kReadAhead = 17 * KiB;

constexpr size_t kStripe = 256 * KiB;

bool is_local(const Fd& socket) {
  sockaddr_in6 here{}, there{};  // an IPv4 address has its port in the same place
  socklen_t size = sizeof here;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&here), &size);
  getpeername(socket.get(), reinterpret_cast<sockaddr*>(&there), &size);
  here.sin6_port = there.sin6_port;
  return std::memcmp(&here, &there, sizeof here) == 0;
}

// One direction of a link.
struct Direction {
  // As much of `head` and `body` as the stripe holds, and the byte after it if they go further.
  struct Message {
    Message(Direction& direction, Bytes head, Bytes body) {
      size_t room = direction.left;
      for (Bytes part : {head, body}) {
        const size_t size = std::min(part.size(), room);
        if (size) slots[count++] = part_of(part.first(size));
        room -= size;
      }
      if (head.size() + body.size() > direction.left) slots[count++] = {&direction.next, 1};
    }
    IoVectors parts() const { return {slots, count}; }

    iovec slots[3];
    size_t count = 0;
  };

  // Takes what a system call moved, and returns how much of that was the caller's.
  size_t advance(size_t size) {
    if (size <= left) return left -= size, size;
    current = next;
    return std::exchange(left, kStripe);
  }

  // Stream n is at index n - 1. Stream 0 is the link's first connection.
  std::vector<Socket> streams;
  uint8_t current = 0, next = 0;
  size_t left = kStripe;  // of the current stripe
};

class TcpLink final : public Link {
 public:
  explicit TcpLink(Socket socket) : socket_(std::move(socket)) {
    if (!is_local(socket_.fd())) return;
    // Within a machine there is no congestion and no delay. Pacing packets only costs, and buffers
    // that grow as they please soon outgrow the cache.
    setsockopt(socket_.fd().get(), IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    const int size = 512 * KiB;
    for (int buffer : {SO_SNDBUF, SO_RCVBUF}) {
      setsockopt(socket_.fd().get(), SOL_SOCKET, buffer, &size, sizeof size);
    }
  }

  // A transfer always ends on the first connection, and so small calls never leave it. There, the
  // acknowledgements ride on the answers and need no packets of their own.
  size_t send(Bytes head, Bytes body, Hints hints) override {
    const bool outlasts_next = head.size() + body.size() + hints.later > out_.left + kStripe;
    wants_streams |= outlasts_next;
    Socket& socket = *socket_of(out_);
    if (!socket.is_sending()) {  // or else it may have encrypted our last choice already
      out_.next = outlasts_next ? (out_.current + 1) % (out_.streams.size() + 1) : 0;
    }
    return out_.advance(socket.send(Direction::Message(out_, head, body).parts()));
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

  bool consume(size_t size) override {
    held_ = held_.subspan(size);
    return true;
  }

  bool before_sleep(uint8_t wants, PollEntries entries) override {
    const Socket* incoming = wants & kBytes ? socket_of(in_) : nullptr;
    if (incoming) entries[0] = {incoming->fd().get(), POLLIN, 0};
    if (wants & kRoom) entries[1] = {socket_of(out_)->fd().get(), POLLOUT, 0};
    return !(incoming && incoming->has_unread());
  }

  void add_stream(bool outgoing, int number, Socket socket) override {
    std::vector<Socket>& streams = (outgoing ? out_ : in_).streams;
    streams.resize(std::max<size_t>(streams.size(), number));
    streams[number - 1] = std::move(socket);
  }

  // The streams send at the same time, so the link has been as busy as the busiest of them.
  Carried carried() const override {
    Carried all = carried_by(socket_.fd());
    for (const Socket& stream : out_.streams) {
      const Carried one = carried_by(stream.fd());
      all = {all.bytes + one.bytes, std::max(all.busy, one.busy)};
    }
    return all;
  }

 private:
  // This is null for a stream that the acceptor has yet to hand over.
  Socket* socket_of(Direction& direction) {
    const size_t number = direction.current;
    if (number == 0) return &socket_;
    const bool known = number <= direction.streams.size() && direction.streams[number - 1];
    return known ? &direction.streams[number - 1] : nullptr;
  }

  size_t read(Buffer head, Buffer body) {
    Socket* socket = socket_of(in_);
    if (!socket) return 0;
    const size_t size = socket->receive(Direction::Message(in_, head, body).parts());
    // Nothing is sent back on a further stream, so the acknowledgement of a stripe's last packet
    // would be delayed. The sender would take that for a loss, and BBR would then slow it down.
    if (size > in_.left && in_.current != 0) set_tcp_option(socket->fd(), TCP_QUICKACK);
    return in_.advance(size);
  }

  // Reads until the window holds `size` bytes at most.
  void fill(size_t size) {
    std::byte* window = window_.get();
    if (!held_.empty()) std::memmove(window, held_.data(), held_.size());
    held_ = {window, held_.size()};
    held_ = {window, held_.size() + read({}, {window + held_.size(), size - held_.size()})};
  }

  Socket socket_;
  Direction out_, in_;
  const std::unique_ptr<std::byte[]> window_ =
      std::make_unique_for_overwrite<std::byte[]>(kPeekSize);
  Bytes held_;  // the part of the window that has been read and not yet consumed
};

}  // namespace

// TCP doubles its pause after each loss, so a link may stay quiet for as long again as an outage
// has lasted. From Linux 6.15 on, the pause can be limited, to a second at least. The kernel gives
// up after 15 tries, so the limit has to grow with `liveness`.
void configure_tcp(const Fd& socket, Seconds liveness) {
  constexpr int kLongestPause = 44;  // TCP_RTO_MAX_MS
  set_tcp_option(socket, kLongestPause, 1000 * std::clamp(liveness.count() / 10, 1.0, 120.0));
  set_tcp_option(socket, TCP_NODELAY);
}

std::unique_ptr<Link> tcp_link(Socket socket) {
  return std::make_unique<TcpLink>(std::move(socket));
}

}  // namespace gangline
