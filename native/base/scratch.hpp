// Temporary buffers that are kept between calls, since fresh pages cost more than copying to them.
#pragma once

#include <utility>

#include "base/basics.hpp"

namespace gangline {

// For one thread at a time. It holds as many buffers as were ever in use at once.
class ScratchPool {
  struct Block {
    std::unique_ptr<std::byte[]> data;
    size_t size = 0;
  };

 public:
  // A buffer that goes back to its pool when this is destroyed or assigned to.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&& other) noexcept { swap(other); }
    Lease& operator=(Lease other) noexcept { return swap(other), *this; }
    ~Lease() {
      if (pool_) pool_->free_.push_back(std::move(block_));
    }

    explicit operator bool() const { return pool_; }
    Buffer buffer() const { return {block_.data.get(), used_}; }

   private:
    friend ScratchPool;

    void swap(Lease& other) {
      std::swap(pool_, other.pool_);
      std::swap(block_, other.block_);
      std::swap(used_, other.used_);
    }

    ScratchPool* pool_ = nullptr;
    Block block_;
    size_t used_ = 0;
  };

  Lease take(size_t size) {
    Lease lease;
    if (free_.empty()) {
      free_.reserve(++count_);  // so that giving a buffer back cannot throw
    } else {
      lease.block_ = std::move(free_.back());
      free_.pop_back();
    }
    if (lease.block_.size < size) {
      lease.block_ = {std::make_unique_for_overwrite<std::byte[]>(size), size};
    }
    lease.pool_ = this;
    lease.used_ = size;
    return lease;
  }

 private:
  std::vector<Block> free_;
  size_t count_ = 0;
};

}  // namespace gangline
