// The messages of one communicator: send, recv, recv_any and sendrecv.
//
// Two members share one link for all their messages, and whichever sends first dials it. On the
// link, each message is an Envelope followed by its bytes. All pending calls advance together, so
// none waits behind another except to keep the order of the messages to one peer.
//
// A link is read only while a receive could take a message from it. The message then goes straight
// into the array of the oldest receive that has its tag. If there is none, it stands in the way of
// a later message that is wanted, so it is *unexpected*, as MPI says: it is copied aside until its
// own receive comes. A sender that nobody receives from fills its link and waits, and takes no
// memory.
#pragma once

#include <deque>

#include "collective/payload.hpp"
#include "collective/queue.hpp"

namespace gangline {

class Mailbox final : public Queue {
 public:
  Mailbox(Generation& generation, uint64_t id, const Members& members)
      : Queue(generation, id, members, false) {}

  void skip(const Call&) override;

 private:
  struct Envelope {
    // Its `root` is the tag. Its `call` is how many sends with this tag to this peer were refused.
    Signature signature;
    uint64_t size;
  };

  struct Unexpected {
    int source;
    Envelope envelope;
    std::unique_ptr<std::byte[]> bytes;
  };

  // One direction of a link, in the middle of a message.
  struct Stream {
    Envelope envelope;
    size_t envelope_done = 0;
    std::optional<ArrayPayload> payload;
    size_t chunk = 0;
    Buffer rest;  // of the open chunk, or of an unexpected message

    bool advance_chunk();
  };

  struct Peer {
    int rank;
    Channel& channel;
    std::deque<Call*> sends{};  // the first is on its way
    size_t receives = 0;        // the unmatched receives that name this peer
    Stream out{}, in{};
    Call* receiver = nullptr;              // of the message that is coming in,
    std::unique_ptr<std::byte[]> aside{};  // or else the room for it
    std::exception_ptr broken{};           // why the link closed while only `recv_any` was reading
    bool listed = false;                   // in `active_`
  };

  void number(Call&) override;
  void advance(Call& own) override;
  void abandon() override;

  void post(Call&);
  void post_receive(Call&);
  Peer& activate(int rank);
  void pump_sends(Peer&);
  void pump_receives(Peer&);
  bool read_envelope(Peer&);
  Call* match(int source, const Envelope&);
  void accept(Call& receiver, int source, const Envelope&);
  void arrive(Unexpected);
  void deliver(const Unexpected&, Call& receiver);
  void finish_part(Call&, bool Call::* part);
  void restart_clock(Call&);
  uint64_t refusals(bool sends, int64_t rank, int64_t tag) const;

  // How many calls were refused for a bad argument, by direction, peer and tag. Under the lock.
  std::map<std::tuple<bool, int64_t, int64_t>, uint64_t> refused_;

  // The driver's.
  std::vector<std::unique_ptr<Peer>> peers_;
  std::vector<Peer*> active_;  // the peers that have work
  std::list<Call*> receives_;  // that no message has matched, oldest first
  size_t from_anyone_ = 0;     // how many of those are `recv_any`
  unsigned first_ = 0;         // rotates, so that `recv_any` starves no peer
  int broken_ = 0;             // how many peers' links have closed
  std::list<Unexpected> unexpected_;
  Call* own_ = nullptr;
};

}  // namespace gangline
