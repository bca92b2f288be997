// The bytes that an algorithm works on.
//
//   chunk    a fixed-size part of a payload, contiguous in host memory while it is open
//   block    a part of a chunk that goes round the ring, both halves, before the next one
//   segment  one member's share of a block
//
// Algorithms open chunks in order and close them in order, with at most two open. That is how a
// list of arrays, a strided view, a host of several members and an array on a GPU all pass through
// bounded memory, and why a member cannot tell which of those its peers have.
#pragma once

#include <algorithm>

#include "base/scratch.hpp"
#include "collective/call.hpp"

namespace gangline {

inline constexpr size_t kChunk = 8 * MiB;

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

inline Piece reading(const View& view) { return {&view, nullptr, 0, view.size}; }
inline Piece writing(const View& view) { return {nullptr, &view, 0, view.size}; }

// Pieces of arrays, end to end. A chunk that lies within one contiguous array in host memory is
// used where it is. Any other is copied to scratch memory when it opens, and back when it closes.
class ArrayPayload final : public Payload {
 public:
  // `device` is the call's, and null for host memory. The span of pieces must outlive this.
  ArrayPayload(ScratchPool&, Device* device, std::span<const Piece>);
  ArrayPayload(ScratchPool& scratch, Device* device, Piece piece);
  ArrayPayload(const ArrayPayload&) = delete;

  Buffer open(size_t chunk) override;
  void close(size_t chunk) override;

  // Copy the whole payload to or from host memory.
  void copy_to(std::byte* to);
  void copy_from(const std::byte* from);

 private:
  struct Cursor {
    size_t piece = 0, offset = 0;
  };

  template <class Visit>
  void walk(Cursor&, size_t bytes, Visit);

  ScratchPool& scratch_;
  Device* const device_;
  const Piece only_{};
  const std::span<const Piece> pieces_;
  const size_t staged_;  // the device's number for this payload
  Cursor opened_, closed_;
  std::array<ScratchPool::Lease, 2> copies_;
};

// Copies between two pieces of one size within this member, unless they are the same memory.
void copy(ScratchPool&, Device*, Piece from, Piece to);

}  // namespace gangline
