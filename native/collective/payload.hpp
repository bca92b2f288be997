// The bytes that a collective works on.
//
//   chunk    a fixed-size part of a payload, contiguous in host memory while it is open
//   block    a part of a chunk that goes round the ring, both halves, before the next one
//   segment  one member's share of a block
//
// Algorithms open chunks in order and close them in order, with at most two open. That is how a
// list of arrays, a host of several members and an array on a GPU all pass through bounded memory,
// and why a member cannot tell which of those its peers have.
#pragma once

#include <algorithm>

#include "member/communicator.hpp"

namespace gangline {

inline constexpr size_t kChunk = 8 * MiB;

// Who uses which of a lane's scratch buffers.
enum Slot : size_t { kEvenChunk, kOddChunk, kReceived, kCompressed };

class Payload {
 public:
  explicit Payload(size_t bytes) : size(bytes) {}
  virtual ~Payload() = default;

  virtual Buffer open(size_t chunk) = 0;
  virtual void close(size_t chunk) = 0;  // what was written to it is now the result

  size_t chunks() const { return std::max<size_t>(1, (size + kChunk - 1) / kChunk); }
  size_t size_of(size_t chunk) const {
    return std::min(kChunk, size - std::min(size, chunk * kChunk));
  }

  const size_t size;
};

// One contiguous array. It is read from `source` and written to `target`; either may be null, and
// they may be the same.
struct Piece {
  const std::byte* source;
  std::byte* target;
  size_t size;
};

// Arrays in host memory, end to end. A chunk that lies within one of them is used where it is.
class HostPayload final : public Payload {
 public:
  HostPayload(Communicator&, std::span<const Piece>);

  Buffer open(size_t chunk) override;
  void close(size_t chunk) override;

 private:
  struct Cursor {
    size_t piece = 0, offset = 0;
  };

  template <class Visit>
  void walk(Cursor&, size_t bytes, Visit);

  Communicator& lane_;
  const std::span<const Piece> pieces_;
  Cursor opened_, closed_;
};

}  // namespace gangline
