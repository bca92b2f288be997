// Replaces the engine's header of this name, so that its algorithms run on simulated links.
#pragma once

#include "base/waiter.hpp"
#include "member/channel.hpp"
#include "member/layout.hpp"

namespace gangline {

struct Members {
  int me, count;

  int size() const { return count; }
};

class Links {
 public:
  const Layout& layout() const;
  Channel& channel(int rank);
  void dial(Channel&) {}  // every link is open already

  template <class Step>
  void drive(Step step) {
    for (begin_step(); !step(); begin_step()) rest();
  }

  Traffic traffic{};
  bool gpus_possible = false;

 private:
  void begin_step();
  void rest();
};

}  // namespace gangline
