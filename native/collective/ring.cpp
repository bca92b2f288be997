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

class Ring {
 public:
  Ring(Context& context, const Team& team, Payload& payload, const Reducer& reducer, size_t segment,
       bool compress)
      : context_(context),
        team_(team),
        payload_(payload),
        reducer_(reducer),
        block_size_(segment * team.size()),
        shrink_(compress ? 2 : 1),
        next_(*context.channel(team.ranks[team.wrap(team.me + 1)])),
        previous_(*context.channel(team.ranks[team.wrap(team.me - 1)])) {
    if (!compress) return;
    // A segment may be a little longer than `segment`, since blocks hold whole elements.
    const size_t longest = std::min(segment, kChunk / team.size()) + 2 * reducer.item_size;
    narrowed_segment_ = context.scratch().take(longest / 2);
    widened_ = context.scratch().take(longest);
  }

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
    Buffer segment;
    size_t done = 0;  // bytes on the wire
  };

  size_t blocks_in(size_t chunk) const {
    return (payload_.size_of(chunk) + block_size_ - 1) / block_size_;
  }

  // Part `index` of `count` that are as equal as whole elements allow.
  Buffer part(Buffer whole, size_t index, size_t count) const {
    const size_t item = reducer_.item_size, items = whole.size() / item;
    const size_t begin = items * index / count, end = items * (index + 1) / count;
    return whole.subspan(begin * item, (end - begin) * item);
  }

  // Finds the cursor's segment. Returns false if it has none, or none yet.
  bool enter(Cursor& cursor, int behind) {
    if (cursor.entered) return true;
    if (cursor.chunk == payload_.chunks() || cursor.chunk == closed_ + 2) return false;
    if (cursor.chunk == opened_) chunks_[opened_++ % 2] = payload_.open(cursor.chunk);
    const Buffer block = part(chunks_[cursor.chunk % 2], cursor.block, blocks_in(cursor.chunk));
    cursor.segment = part(block, team_.wrap(team_.me - cursor.step - behind), team_.size());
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
    Bytes wire = at.segment;
    size_t ready = wire.size() / shrink_;
    if (at.step > 0 && receiving_.steps_taken < at.steps_taken) {
      const bool arriving = receiving_.entered && receiving_.steps_taken + 1 == at.steps_taken;
      ready = arriving ? receiving_.done : 0;
    }
    if (shrink_ > 1) {
      const Buffer narrow = narrowed_segment_.buffer().first(at.segment.size() / 2);
      const size_t size = std::min(ready - narrowed_, 128 * KiB);
      narrow_to_bf16(narrow.data() + narrowed_, wire.data() + 2 * narrowed_, size / 2);
      if (size > 0) context_.note_progress();
      wire = narrow;
      ready = narrowed_ += size;
    }
    Outgoing transfer{&next_, wire, at.done};
    const bool complete = transfer.pump(ready);
    at.done = transfer.done;
    if (complete) narrowed_ = 0, advance(at);
  }

  void receive() {
    Cursor& at = receiving_;
    bool complete;
    if (at.step >= team_.size() - 1 && shrink_ == 1) {
      Incoming transfer{&previous_, at.segment, at.done};
      complete = transfer.pump();
      at.done = transfer.done;
    } else {
      Absorbing transfer{&previous_, at.segment.size() / shrink_, reducer_.item_size / shrink_,
                         at.done};
      complete = transfer.pump([&](Bytes arrived, size_t offset) {
        absorb(arrived, at.segment.subspan(offset * shrink_, arrived.size() * shrink_));
      });
      at.done = transfer.done;
    }
    if (!complete) return;
    advance(at);
    passed_ = at.step == 0 ? 0 : passed_ + team_.weights[team_.wrap(team_.me - at.step)];
  }

  void absorb(Bytes arrived, Buffer mine) {
    const int step = receiving_.step, last_merge = team_.size() - 2;
    const size_t count = mine.size() / reducer_.item_size;
    if (step > last_merge) return widen_from_bf16(mine.data(), arrived.data(), count);
    const std::byte* theirs = arrived.data();
    Buffer spare;
    if (shrink_ > 1) {
      spare = widened_.buffer().first(mine.size());
      widen_from_bf16(spare.data(), theirs, count);
      theirs = spare.data();
    }
    const int behind = passed_ + team_.weights[team_.wrap(team_.me - step - 1)];
    reducer_.merge(mine.data(), theirs, mine.data(), mine.size(),
                   {behind, team_.weights[team_.me]});
    if (step < last_merge) return;
    reducer_.finish(mine, team_.total);
    if (shrink_ > 1) {  // the others get this result rounded, so round it here too
      narrow_to_bf16(spare.data(), mine.data(), count);
      widen_from_bf16(mine.data(), spare.data(), count);
    }
  }

  Context& context_;
  const Team& team_;
  Payload& payload_;
  const Reducer& reducer_;
  const size_t block_size_;
  const size_t shrink_;  // bytes in memory for each byte on the wire
  Channel& next_;
  Channel& previous_;
  std::array<Buffer, 2> chunks_;
  size_t opened_ = 0, closed_ = 0;
  Cursor sending_, receiving_;
  ScratchPool::Lease narrowed_segment_, widened_;  // only with compression
  size_t narrowed_ = 0;                            // of the segment being sent
  int passed_ = 0;  // how many members' values the earlier steps of this block have brought
};

}  // namespace

void reduce_round_ring(Context& context, const Team& team, Payload& payload, const Reducer& reducer,
                       size_t segment, bool compress) {
  Ring(context, team, payload, reducer, segment, compress).run();
}

}  // namespace gangline
