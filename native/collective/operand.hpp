// The arrays of a call, end to end, from which an algorithm can make payloads of any part.
#pragma once

#include "collective/payload.hpp"

namespace gangline {

// It is as cheap to copy as a span, and everything that it refers to lasts as long as the call.
class Operand {
 public:
  Operand(ScratchPool& scratch, Call& call, std::span<const Piece> pieces)
      : scratch_(&scratch), arena_(&call.arena), device_(call.device), pieces_(pieces) {}

  size_t size() const { return total_size(pieces_); }
  std::span<const Piece> pieces() const { return pieces_; }
  ArrayPayload payload() const { return ArrayPayload(*this); }

  // Whether a payload that only reads it, or only writes it, needs no copy.
  bool is_in_place() const {
    return !device_ && pieces_.size() == 1 &&
           (pieces_[0].target ? pieces_[0].target : pieces_[0].source)->contiguous;
  }

  Operand slice(size_t offset, size_t size) const;

  // Part `index` of `count` that are as equal as whole elements of `item_size` allow.
  Operand part(int index, int count, size_t item_size) const;

  // The same bytes, but for a payload that only reads the inputs, only writes the outputs, reads
  // what has been written to the outputs, or changes the outputs in place.
  Operand inputs() const { return with(&Piece::source, nullptr); }
  Operand outputs() const { return with(nullptr, &Piece::target); }
  Operand results() const { return with(&Piece::target, nullptr); }
  Operand results_in_place() const { return with(&Piece::target, &Piece::target); }

  // An operand in the same call for some host memory, which is changed in place.
  Operand over(Buffer) const;

  // Several operands of one call, end to end.
  static Operand join(std::span<const Operand>);

 private:
  friend class ArrayPayload;
  using Role = const View* Piece::*;

  Operand with(Role source, Role target) const;
  Operand made_of(std::span<const Piece>) const;
  Piece* allocate(size_t count) const;

  ScratchPool* scratch_;
  Arena* arena_;
  Device* device_;
  std::span<const Piece> pieces_;
};

}  // namespace gangline
