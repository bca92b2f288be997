// Copies bytes into memory that another core will read.
//
// If the two cores share a cache, ordinary stores are best. If they do not, each store must first
// take its line back from the reader, and stores that go past the cache are about twice as fast.
// Which case holds changes whenever the scheduler or a hypervisor moves a thread, so the copier
// times its copies, and now and then tries the other way.
#pragma once

#include "base/basics.hpp"

namespace gangline {

class Copier {
 public:
  // The bytes are visible to other cores before any later store is.
  void copy(std::byte* to, Bytes from);

 private:
  float seconds_per_byte_[2]{};  // through the cache, and past it
  unsigned copies_ = 0;
};

}  // namespace gangline
