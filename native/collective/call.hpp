// The one description of a call, for every kind of call and for arrays in any memory.
//
// The caller fills in the arguments and hands the Call to `Communicator::run` or `submit`. The
// engine checks the arguments, works out the signature, queues the call, and picks its algorithm.
#pragma once

#include <atomic>
#include <cstdlib>
#include <exception>
#include <functional>
#include <list>
#include <thread>

#include "collective/view.hpp"
#include "member/links.hpp"

namespace gangline {

// A bad argument. Nothing has been sent, and the generation goes on.
struct Refusal : std::invalid_argument {
  enum class Kind { type, value };

  Refusal(Kind why, const std::string& message) : std::invalid_argument(message), kind(why) {}

  Kind kind;
};

// A part of an array's bytes. It is read from `source` and written to `target`; either may be
// null, and they may be the same memory.
struct Piece {
  const View* source;
  const View* target;
  size_t offset, size;
};

// A range of the windows' bytes. Its members' values are merged in the order of their ranks, from
// `first` on and round to the one before it.
struct Stretch {
  uint64_t offset, size, first;
};

struct Call;

// The GPU that holds a call's arrays. The engine never touches their addresses. Instead the device
// stages each chunk of a payload in host memory while that chunk is open.
class Device {
 public:
  virtual ~Device() = default;

  // Whether the work that the caller had queued, and any `allocate`, has finished.
  virtual bool ready() = 0;

  // `begin` points each view that is not contiguous at a contiguous copy. `end` writes those copies
  // back if the call succeeded, and in any case returns only when no copy is in flight.
  // `end(false)` may come at any time, and does not throw.
  virtual void begin(Call&) = 0;
  virtual void end(bool succeeded) = 0;

  virtual std::byte* allocate(const View& result) = 0;
  virtual void copy(std::byte* to, const std::byte* from, size_t size) = 0;

  // `stage` returns a number for a payload, whose chunks are then opened and closed in order.
  virtual size_t stage(std::span<const Piece>) = 0;
  virtual std::byte* open(size_t payload, size_t chunk) = 0;
  virtual void close(size_t payload, size_t chunk) = 0;

  // These are for windows.cpp. `offer_window` describes this member's window in `handle`, unless it
  // has none or cannot merge such values. `map_windows` takes every member's handle, and returns
  // the windows' addresses, or none if one cannot be read. `merge` writes to this member's window.
  virtual void offer_window(Dtype, Op, Buffer handle) = 0;
  virtual std::vector<std::byte*> map_windows(Bytes handles) = 0;
  virtual void merge(std::span<const Stretch>) = 0;
  virtual void finish_work() = 0;  // waits for every `copy` and `merge`

  std::function<void()> await_ready;  // the queue's way to wait for `ready`, which can be ended
  std::atomic<bool> busy = false;     // the call is waiting for this device, and not for a peer
};

// An array that a call has made because the caller gave no `out`.
struct Result {
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };

  View view;
  std::unique_ptr<std::byte, Free> memory;  // null on a device
};

struct Call : WaitListener {
  explicit Call(Kind what) : kind(what) {}
  Call(const Call&) = delete;
  virtual ~Call() = default;

  // Tells the owner of a submitted call that it is over. It runs under the queue's lock.
  virtual void on_done() {}

  std::string describe() const;

  Arena arena;

  // The arguments.

  const Kind kind;
  ArenaVector<View> inputs{&arena}, outputs{&arena};
  bool has_out = false;  // `outputs` came from the caller
  // Whether the caller gave a list with an array for each rank, where a single array would also do.
  bool inputs_by_rank = false, outputs_by_rank = false;
  Op op = Op::sum;
  bool compress = false;
  int64_t root = 0, destination = 0, source = 0, tag = 0;
  uint64_t structure = 0;  // a digest of the keys and nesting of the containers that held `inputs`
  Seconds timeout{};
  Device* device = nullptr;           // null for host memory
  std::function<void()> body;         // of a call through the coordinator
  const std::string* site = nullptr;  // the line of the program that makes it; never freed

  // What the call leaves. The root of a scatter also sends its `tensors` to the others.

  std::list<Result, ArenaAllocator<Result>> results{&arena};
  bool tensors = false;  // new arrays should come back as PyTorch's
  int sender = -1;       // of the message that was received
  std::exception_ptr error;

  // The engine's own.

  enum class State { queued, started, done };

  Signature signature;
  State state = State::queued;
  std::thread::id caller;                         // of a blocking call; none for a submitted one
  std::atomic<bool> awaited = false;              // a thread is waiting for this submitted call
  std::atomic<Clock::time_point> wanted_since{};  // when the program first waited for it, if it has
  Clock::time_point started;
  uint64_t order = 0;  // among the calls of all of this member's queues
  Deadline deadline;
  std::list<Call*>::iterator place;
  bool sending = false, receiving = false;  // the parts of a message call that are unfinished
  int ahead = 0;  // how many of those parts wait behind an earlier message
  uint64_t refused_sends = 0, refused_receives = 0;  // before it, with the same peer and tag
};

inline bool is_blocking(const Call& call) { return call.caller != std::thread::id(); }

// Checks the arguments and works out the signature, or throws Refusal. Afterwards `inputs` are the
// arrays that this member reads and `outputs` those that it writes, so an array that is changed in
// place is in both.
void validate(Call&, const Members&, bool blocking);

// Where part `rank` of `size` starts, when rows are split as by numpy.array_split.
inline int64_t first_row(int64_t rows, int rank, int size) {
  return rank * (rows / size) + std::min<int64_t>(rank, rows % size);
}

}  // namespace gangline
