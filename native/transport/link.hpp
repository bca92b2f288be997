// A two-way stream of bytes between two members. No method blocks.
#pragma once

#include <poll.h>

#include <memory>

#include "base/basics.hpp"
#include "transport/socket.hpp"

namespace gangline {

// What a blocked call waits for on a link, as bits.
enum Wants : uint8_t {
  kBytes = 1,     // bytes from the peer
  kRoom = 2,      // room to send
  kAnyBytes = 4,  // bytes from this peer or from any other; only the coordinator needs to know
};

// Every link can hold this many bytes for `peek`, without any of them being consumed.
inline constexpr size_t kAlwaysPeekable = 16 * KiB;

// What a link needs to know in order to pick the best way to move a body.
struct Hints {
  size_t later;  // how many bytes will follow the body, once they are ready
  // The sender's core has other work, and the receiver will `receive` the body and not `peek` at
  // it.
  bool busy;
  // If the body fits in the link's buffer, the sender must not have to wait for the receiver.
  bool buffered;
};

// What the network has delivered for the sender of a link. `busy` is the time in which bytes were
// on their way, and leaves out the time in which the receiver had no room for more. So the ratio is
// the network's own rate, however late either member is.
struct Carried {
  uint64_t bytes = 0;
  Clock::duration busy{};
};

Carried carried_by(const Fd& tcp_socket);

// What a sleeping call polls for one link.
using PollEntries = std::span<pollfd, 2>;

// Methods throw std::system_error when the link is broken.
class Link {
 public:
  virtual ~Link() = default;

  // Both move as much as they can of `head` followed by `body`, and return how much that was. The
  // peer may go on reading a body after `send` has returned. So the caller must leave the rest of
  // it as it is, and must offer that rest again until all of it has been counted, or `withdraw`.
  virtual size_t send(Bytes head, Bytes body, Hints) = 0;
  virtual size_t receive(Buffer head, Buffer body) = 0;
  virtual void withdraw() {}

  // Shows up to `most` bytes that have arrived, where they lie. They stay until they are consumed.
  // If `consume` returns false, the peer withdrew them meanwhile, and nothing more will arrive.
  virtual Bytes peek(size_t most) = 0;
  virtual bool consume(size_t size) = 0;

  // Brackets a sleep. `before_sleep` fills in what to poll, or returns false if the wait is over.
  virtual bool before_sleep(uint8_t wants, PollEntries) = 0;
  virtual void after_sleep(PollEntries) {}

  // Gives a TCP link one more connection for one direction. They are numbered from 1.
  virtual void add_stream(bool /*outgoing*/, int /*number*/, Socket) {}

  virtual Carried carried() const { return {}; }

  // The link sets this when it has enough to send that more connections could help.
  bool wants_streams = false;
};

inline constexpr int kMostStreams = 64;

// Sets up a new TCP connection between members, which should outlast an outage of `liveness`.
void configure_tcp(const Fd&, Seconds liveness);

std::unique_ptr<Link> tcp_link(Socket);

// Makes the shared memory for a link: two pipes, each of `capacity` bytes (a multiple of 64 KiB).
// All of it is allocated at once, so that touching it can never raise SIGBUS. The file has no name,
// so the kernel frees it with its last user.
Fd make_segment(size_t capacity);

// Each side maps the segment before the handshake ends, and makes its link afterwards.
class Mapping;
std::shared_ptr<Mapping> map_segment(const Fd& segment, bool dialled);

// `socket` is the Unix socket that carried the segment. A byte on it wakes a sleeping peer, and its
// closing shows that the peer has gone.
std::unique_ptr<Link> shared_link(Fd socket, std::shared_ptr<Mapping>);

}  // namespace gangline
