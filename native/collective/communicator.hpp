// A fixed set of members that make calls together: the whole group, or a subgroup. This is the
// engine's one way in.
#pragma once

#include "collective/queue.hpp"

namespace gangline {

class Communicator {
 public:
  // Every member gives the same `id`, which is kWorld or odd, and the same `ranks`: for each rank
  // of the communicator, that member's rank in the whole group.
  Communicator(std::shared_ptr<Generation>, uint64_t id, std::vector<int> ranks);
  ~Communicator();  // closes a subgroup, whose calls must all be over

  // Validates a call, and makes it on this thread or in the background (see queue.hpp). A Refusal
  // leaves the generation alive, and any other error has ended it.
  void run(Call& call) { admit(call, true).run(call); }
  void submit(Call& call) { admit(call, false).submit(call); }

  // Counts a call whose arguments were refused before they could be described.
  void skip(const Call& call) { queue_for(call).skip(call); }

  // Frees a subgroup's links and threads, once its calls are over. The whole group keeps them until
  // its generation closes.
  void close();

  const std::shared_ptr<Generation> generation;
  const Members members;

 private:
  Queue& queue_for(const Call& call) { return is_message(call.kind) ? *mailbox_ : *collectives_; }
  Queue& admit(Call&, bool blocking);

  const std::shared_ptr<Queue> collectives_, mailbox_;
};

}  // namespace gangline
