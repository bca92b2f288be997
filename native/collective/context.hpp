// All that an algorithm may use: its peers, the channels to them, and memory.
#pragma once

#include "collective/operand.hpp"
#include "member/links.hpp"

namespace gangline {

class Context {
 public:
  Context(Links& links, ScratchPool& scratch, const Members& members, Call& call)
      : rank(members.me), size(members.size()), links_(links), scratch_(scratch), call_(call) {}

  const Layout& layout() const { return links_.layout(); }

  // The rank that is `distance` places after this member's, and less than once round the ring.
  int after(int distance) const {
    const int sum = rank + distance;
    return sum < 0 ? sum + size : sum < size ? sum : sum - size;
  }

  // Both ends of a link know that a collective needs it, so the lower rank is the one that dials.
  Channel* channel(int peer) {
    Channel& found = links_.channel(peer);
    if (rank < peer) links_.dial(found);
    return &found;
  }

  ScratchPool& scratch() { return scratch_; }
  bool& gpus_possible() { return links_.gpus_possible; }
  Arena& arena() { return call_.arena; }

  // These take parts of the call's arrays. A span of them must outlive the operand.
  Operand operand(std::span<const Piece> pieces = {}) { return {scratch_, call_, pieces}; }
  Operand operand(Piece piece) {
    return operand({new (arena().allocate(sizeof piece)) Piece(piece), 1});
  }
  void copy(Piece from, Piece to) { gangline::copy(scratch_, call_.device, from, to); }

  // Calls `step`, which tries its channels without blocking, until it returns true.
  template <class Step>
  void drive(Step step) {
    links_.drive(step);
  }

  // Keeps `drive` from sleeping after a step that did work but moved no bytes.
  void note_progress() { links_.traffic.moved = true; }

  const int rank, size;

 private:
  Links& links_;
  ScratchPool& scratch_;
  Call& call_;
};

}  // namespace gangline
