// The pipelined ring.
//
// A block takes 2 * (size - 1) steps. In step s, a member sends segment (me - s) to the next member
// and receives segment (me - s - 1) from the one before. In the first half of the steps it merges
// what arrives with its own values; in the second half, what arrives is the result.
//
// So a step sends what the step before it received, and it does so byte by byte, as soon as they
// are ready. The first step of a block waits for nothing, which keeps the link busy between blocks.
#include <array>

#include "collective/algorithms.hpp"
#include "collective/transfer.hpp"

namespace gangline {
namespace {

size_t count_blocks(size_t chunk_size, int members, size_t segment) {
  return (chunk_size + members * segment - 1) / (members * segment);
}

class Ring {
 public:
  Ring(Context& context, const Team& team, Payload& payload, const Reducer& reducer, size_t segment)
      : context_(context),
        team_(team),
        payload_(payload),
        reducer_(reducer),
        segment_(segment),
        next_(*context.channel(team.after(1))),
        previous_(*context.channel(team.after(-1))) {}

  void run() {
    context_.drive([this] {
      if (enter(sending_, 0)) send();
      if (enter(receiving_, 1)) receive();
      for (; closed_ < std::min(sending_.chunk, receiving_.chunk); ++closed_)
        payload_.close(closed_);
      return closed_ == payload_.chunks();
    });
  }

 private:
  struct Cursor {
    size_t chunk = 0, block = 0;
    int step = 0;
    uint64_t steps_taken = 0;
    bool entered = false;
    Chunk segment;
    size_t done = 0;  // bytes
  };

  size_t blocks_in(size_t chunk) const {
    return count_blocks(payload_.size_of(chunk), team_.size(), segment_);
  }

  // Finds the cursor's segment. Returns false if it has none, or none yet.
  bool enter(Cursor& cursor, int behind) {
    if (cursor.entered) return true;
    if (cursor.chunk == payload_.chunks() || cursor.chunk == closed_ + 2) return false;
    if (cursor.chunk == opened_) chunks_[opened_++ % 2] = payload_.open_apart(cursor.chunk);
    cursor.segment = chunks_[cursor.chunk % 2]
                         .part(cursor.block, blocks_in(cursor.chunk), reducer_)
                         .part(team_.wrap(team_.me - cursor.step - behind), team_.size(), reducer_);
    cursor.done = 0;
    return cursor.entered = true;
  }

  void advance(Cursor& cursor) {
    context_.note_progress();
    cursor.entered = false;
    ++cursor.steps_taken;
    if (++cursor.step < 2 * (team_.size() - 1)) return;
    cursor.step = 0;
    if (++cursor.block < blocks_in(cursor.chunk)) return;
    cursor.block = 0;
    ++cursor.chunk;
  }

  void send() {
    Cursor& at = sending_;
    Outgoing transfer{&next_, at.step == 0 ? at.segment.source : at.segment.target, at.done};
    size_t ready = transfer.data.size();
    if (at.step > 0 && receiving_.steps_taken < at.steps_taken) {
      const bool arriving = receiving_.entered && receiving_.steps_taken + 1 == at.steps_taken;
      ready = arriving ? receiving_.done : 0;
    }
    const bool complete = transfer.pump(ready);
    at.done = transfer.done;
    if (complete) advance(at);
  }

  void receive() {
    Cursor& at = receiving_;
    bool complete;
    if (at.step >= team_.size() - 1) {
      Incoming transfer{&previous_, at.segment.target, at.done};
      complete = transfer.pump();
      at.done = transfer.done;
    } else {
      Absorbing transfer{&previous_, at.segment.target.size(), reducer_.item_size, at.done};
      complete = transfer.pump([this](Bytes arrived, size_t offset) { absorb(arrived, offset); });
      at.done = transfer.done;
    }
    if (!complete) return;
    advance(at);
    passed_ = at.step == 0 ? 0 : passed_ + team_.weights[team_.wrap(team_.me - at.step)];
  }

  void absorb(Bytes arrived, size_t offset) {
    const Cursor& at = receiving_;
    const Buffer sum = at.segment.target.subspan(offset, arrived.size());
    const int behind = passed_ + team_.weights[team_.wrap(team_.me - at.step - 1)];
    reducer_.merge(sum.data(), arrived.data(), &at.segment.source[offset], sum.size(),
                   {behind, team_.weights[team_.me]});
    if (at.step == team_.size() - 2) reducer_.finish(sum, team_.total);
  }

  Context& context_;
  const Team& team_;
  Payload& payload_;
  const Reducer& reducer_;
  const size_t segment_;
  Channel& next_;
  Channel& previous_;
  std::array<Chunk, 2> chunks_;
  size_t opened_ = 0, closed_ = 0;
  Cursor sending_, receiving_;
  int passed_ = 0;  // how many members' values the earlier steps of this block have brought
};

}  // namespace

void reduce_round_ring(Context& context, const Team& team, Payload& payload, const Reducer& reducer,
                       size_t segment) {
  Ring(context, team, payload, reducer, segment).run();
}

std::vector<Stretch> ring_segments(size_t chunk_size, int members, const Reducer& reducer,
                                   size_t segment) {
  std::vector<Stretch> segments;
  const size_t blocks = count_blocks(chunk_size, members, segment);
  for (size_t block = 0; block < blocks; ++block) {
    const auto [start, length] = share_of(chunk_size, block, blocks, reducer.item_size);
    for (int first = 0; first < members; ++first) {
      const auto [offset, size] = share_of(length, first, members, reducer.item_size);
      segments.push_back({start + offset, size, uint64_t(first)});
    }
  }
  return segments;
}

}  // namespace gangline
