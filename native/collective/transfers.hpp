// Whole operands on their way to and from several peers, with at most one each way for each peer.
//
// Only the first few of each direction are under way at once. That cannot deadlock as long as the
// members list them in matching orders, such as by distance.
#pragma once

#include "collective/operand.hpp"
#include "collective/transfer.hpp"

namespace gangline {

class Transfers {
 public:
  explicit Transfers(Context& context) : context_(context) {}

  // An empty operand is left out, and so carries no signature.
  void send(int rank, Operand operand) { add(sends_, rank, operand); }
  void receive(int rank, Operand operand) { add(receives_, rank, operand); }

  // These move what they can without blocking, and return true when all of it has been moved.
  bool pump_sends() { return sends_.empty() || pump(sends_); }
  bool pump_receives() { return receives_.empty() || pump(receives_); }

  void finish();

 private:
  template <class Transfer>
  struct Stream {
    Stream(int peer, Operand moved) : rank(peer), operand(moved) {}

    int rank;
    Operand operand;
    std::optional<ArrayPayload> payload{};  // once it is under way
    size_t chunk = 0;
    Transfer transfer{};  // of the open chunk; it has no channel between chunks
  };

  template <class Transfer>
  using Streams = std::list<Stream<Transfer>>;

  template <class Transfer>
  void add(Streams<Transfer>& streams, int rank, Operand operand) {
    if (operand.size()) streams.emplace_back(rank, operand);
  }

  template <class Transfer>
  bool pump(Streams<Transfer>&);

  Context& context_;
  Streams<Outgoing> sends_;
  Streams<Incoming> receives_;
};

}  // namespace gangline
