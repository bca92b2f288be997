// A two-way stream of bytes between two members. No method blocks.
#pragma once

#include <poll.h>

#include <memory>

#include "base/basics.hpp"
#include "base/fd.hpp"

namespace gangline {

// What a blocked call waits for on a link, as bits.
enum Wants : uint8_t { kBytes = 1, kRoom = 2 };

// Methods throw std::system_error when the link is broken.
class Link {
 public:
  virtual ~Link() = default;

  // Both move as much as they can of `head` followed by `body`, and return how much that was.
  virtual size_t send(Bytes head, Bytes body) = 0;
  virtual size_t receive(Buffer head, Buffer body) = 0;

  // Shows up to `most` bytes that have arrived, where they lie. They stay until they are consumed,
  // which must be before the next `receive`.
  virtual Bytes peek(size_t most) = 0;
  virtual void consume(size_t size) = 0;

  // Brackets a sleep. `before_sleep` fills in what to poll, or returns false if the wait is over.
  virtual bool before_sleep(uint8_t wants, pollfd& entry) = 0;
  virtual void after_sleep(const pollfd&) {}
};

std::unique_ptr<Link> tcp_link(Fd socket);

// A file of two pipes, each of `capacity` bytes (a multiple of 64 KiB), with all its memory already
// claimed, so that touching it can never raise SIGBUS. It has no name, and dies with its users.
Fd make_segment(size_t capacity);

class Mapping;
std::shared_ptr<Mapping> map_segment(const Fd& segment);

// `socket` is the Unix socket that carried the segment. It wakes a sleeping peer and shows its
// death.
std::unique_ptr<Link> shared_link(Fd socket, std::shared_ptr<Mapping>, bool dialled);

}  // namespace gangline
