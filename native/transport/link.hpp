// A two-way stream of bytes between two members. No method blocks.
#pragma once

#include <poll.h>

#include <memory>

#include "base/basics.hpp"
#include "base/fd.hpp"

namespace gangline {

// What a blocked call waits for on a link, as bits.
enum Wants : uint8_t {
  kBytes = 1,     // bytes from the peer
  kRoom = 2,      // room to send
  kAnyBytes = 4,  // bytes from this peer or from any other; only the coordinator needs to know
};

// Every link can hold this many bytes for `peek`, without any of them being consumed.
inline constexpr size_t kAlwaysPeekable = 16 * KiB;

// Methods throw std::system_error when the link is broken.
class Link {
 public:
  virtual ~Link() = default;

  // Both move as much as they can of `head` followed by `body`, and return how much that was.
  virtual size_t send(Bytes head, Bytes body) = 0;
  virtual size_t receive(Buffer head, Buffer body) = 0;

  // Shows up to `most` bytes that have arrived, where they lie. They stay until they are consumed.
  virtual Bytes peek(size_t most) = 0;
  virtual void consume(size_t size) = 0;

  // Brackets a sleep. `before_sleep` fills in what to poll, or returns false if the wait is over.
  virtual bool before_sleep(uint8_t wants, pollfd& entry) = 0;
  virtual void after_sleep(const pollfd&) {}
};

std::unique_ptr<Link> tcp_link(Fd socket);

// Makes the shared memory for a link: two pipes, each of `capacity` bytes (a multiple of 64 KiB).
// All of it is allocated at once, so that touching it can never raise SIGBUS. The file has no name,
// so the kernel frees it with its last user.
Fd make_segment(size_t capacity);

class Mapping;
std::shared_ptr<Mapping> map_segment(const Fd& segment);

// `socket` is the Unix socket that carried the segment. A byte on it wakes a sleeping peer, and its
// closing shows that the peer has gone.
std::unique_ptr<Link> shared_link(Fd socket, std::shared_ptr<Mapping>, bool dialled);

}  // namespace gangline
