// Memory that lasts as long as one call, for the small things that describe it.
//
// A small call takes less than a microsecond, so it cannot afford the heap. Nor can it afford
// std::pmr, whose every allocation and release is a virtual call.
#pragma once

#include <algorithm>
#include <forward_list>

#include "base/basics.hpp"

namespace gangline {

class Arena {
 public:
  Arena() {}  // not `= default`, which would let `Arena()` zero the buffer
  Arena(const Arena&) = delete;

  void* allocate(size_t size) {
    size = (size + kAlignment - 1) / kAlignment * kAlignment;
    if (size > left_) grow(size);
    left_ -= size;
    return (next_ += size) - size;
  }

 private:
  static constexpr size_t kAlignment = alignof(std::max_align_t), kBlock = 1024;

  [[gnu::noinline]] void grow(size_t size) {
    left_ = std::max(size, kBlock);
    next_ = blocks_.emplace_front(std::make_unique_for_overwrite<std::byte[]>(left_)).get();
  }

  alignas(kAlignment) std::byte first_[kBlock];
  std::byte* next_ = first_;
  size_t left_ = kBlock;
  std::forward_list<std::unique_ptr<std::byte[]>> blocks_;
};

template <class T>
struct ArenaAllocator {
  using value_type = T;

  ArenaAllocator(Arena* source) : arena(source) {}
  template <class Other>
  ArenaAllocator(ArenaAllocator<Other> other) : arena(other.arena) {}

  T* allocate(size_t count) { return static_cast<T*>(arena->allocate(count * sizeof(T))); }
  void deallocate(T*, size_t) {}
  bool operator==(const ArenaAllocator&) const = default;

  Arena* arena;
};

template <class T>
using ArenaVector = std::vector<T, ArenaAllocator<T>>;

}  // namespace gangline
