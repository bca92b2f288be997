// A *window* is a buffer on a member's GPU that the other members of its host map with CUDA IPC. An
// array passes through the windows a windowful at a time, in three steps with a barrier after each:
//
//   1. Each member copies its values into its own window.
//   2. Each merges one share of all the windows, and puts the result in its own.
//   3. Each copies every share from the window that has it to the array.
//
// So no member writes to another's memory, or ever sees another's array. Values are merged in the
// order in which the host's ring would merge them, so it makes no difference to the bits whether a
// call could use the windows.
//
// The members first have to learn that all of their arrays are on GPUs, which costs a round even if
// none is. They stop asking once one of them has answered that its machine has no GPU.
#include "collective/windows.hpp"

#include <unistd.h>

#include "collective/algorithms.hpp"

namespace gangline {
namespace {

constexpr int kMostMembers = 16;

enum class Vote : uint8_t { never, no, yes };

void combine(Context& context, Buffer data, Op op) {
  all_reduce(context, context.operand().over(data), reducer_for(Dtype::u8, op));
}

Vote lowest(Context& context, Vote vote) {
  combine(context, buffer_of(vote), Op::min);
  return vote;
}

// `agree` would not do, since it sends nothing once the call's signatures have been exchanged.
void barrier(Context& context) { lowest(context, Vote::yes); }

// Returns the address of each member's window, or none if any member lacks one of them.
std::vector<std::byte*> open_windows(Context& context, const Call& call, Dtype dtype) {
  static const bool has_driver = access("/dev/nvidiactl", F_OK) == 0;
  const Vote vote = lowest(context, call.device ? Vote::yes : has_driver ? Vote::no : Vote::never);
  context.gpus_possible() = vote != Vote::never;
  if (vote != Vote::yes) return {};

  const ScratchPool::Lease lease = context.scratch().take(context.size * kWindowHandle);
  const Buffer handles = lease.buffer();
  std::ranges::fill(handles, std::byte());
  call.device->offer_window(dtype, call.op,
                            handles.subspan(context.rank * kWindowHandle, kWindowHandle));
  combine(context, handles, Op::bit_or);
  std::vector<std::byte*> windows = call.device->map_windows(handles);
  if (lowest(context, windows.empty() ? Vote::no : Vote::yes) != Vote::yes) windows.clear();
  return windows;
}

// The parts of the ring's segments that lie from `begin` to `end` in a windowful of `size` bytes.
std::vector<Stretch> stretches(Context& context, const Reducer& reducer, size_t size, size_t begin,
                               size_t end) {
  std::vector<Stretch> found;
  for (size_t chunk = 0; chunk < size; chunk += kChunk) {
    for (const Stretch& segment : ring_segments(std::min(kChunk, size - chunk), context.size,
                                                reducer, segment_size(context.layout()))) {
      const size_t from = std::max(begin, chunk + segment.offset),
                   to = std::min(end, chunk + segment.offset + segment.size);
      if (from < to) found.push_back({from, to - from, segment.first});
    }
  }
  return found;
}

void reduce_windowful(Context& context, Device& device, std::span<std::byte* const> windows,
                      Operand operand, const Reducer& reducer) {
  const size_t size = operand.size();
  auto share = [&](int rank) { return share_of(size, rank, context.size, reducer.item_size); };
  auto end_step = [&] {
    device.finish_work();
    barrier(context);
  };

  for (std::byte* to = windows[context.rank]; const Piece& piece : operand.pieces()) {
    device.copy(to, piece.source->data + piece.offset, piece.size);
    to += piece.size;
  }
  end_step();

  const auto [begin, length] = share(context.rank);
  if (length) device.merge(stretches(context, reducer, size, begin, begin + length));
  end_step();

  for (int step = 0; step < context.size; ++step) {
    const int rank = context.after(step);  // so that no window is read by all at once
    const auto [offset, bytes] = share(rank);
    const Operand part = operand.slice(offset, bytes);
    for (const std::byte* from = windows[rank] + offset; const Piece& piece : part.pieces()) {
      device.copy(piece.target->data + piece.offset, from, piece.size);
      from += piece.size;
    }
  }
  end_step();
}

}  // namespace

bool all_reduce_in_windows(Context& context, const Call& call, Operand operand, Dtype dtype) {
  const size_t size = operand.size();
  if (size < least_for_windows.load(std::memory_order_relaxed) || !context.gpus_possible() ||
      !context.layout().one_host || context.size == 1 || context.size > kMostMembers ||
      choose(Task::all_reduce, context.layout(), context.size, size) != Algorithm::ring) {
    return false;
  }
  const std::vector<std::byte*> windows = open_windows(context, call, dtype);
  if (windows.empty()) return false;
  for (size_t at = 0; at < size; at += kWindow) {
    reduce_windowful(context, *call.device, windows,
                     operand.slice(at, std::min(kWindow, size - at)), reducer_for(dtype, call.op));
  }
  // A member whose call fails may reuse its window at once. If it has already sent its part of the
  // last barrier, a slower member could read other values there, and still pass that barrier.
  // Nobody comes to this further one unless its window stayed as it was until all had finished
  // reading.
  barrier(context);
  return true;
}

}  // namespace gangline
