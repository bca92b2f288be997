// The few types that every part of the engine shares.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

namespace gangline {

using Bytes = std::span<const std::byte>;
using Buffer = std::span<std::byte>;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline constexpr size_t KiB = 1024;
inline constexpr size_t MiB = 1024 * KiB;

template <class T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <class T>
Buffer buffer_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

// What stopped a call, as this member saw it. The coordinator has the last word.
struct Fault : std::runtime_error {
  enum class Kind { link, mismatch, timeout, ended };

  Fault(Kind why, const std::string& message, int other = -1)
      : std::runtime_error(message), kind(why), peer(other) {}

  Kind kind;
  int peer;  // a rank of the whole group, or -1
};

// Memory that is kept between calls. Growing it loses its contents.
class Scratch {
 public:
  Buffer get(size_t size) {
    if (size > size_) {
      data_ = std::make_unique_for_overwrite<std::byte[]>(size);
      size_ = size;
    }
    return {data_.get(), size};
  }

 private:
  std::unique_ptr<std::byte[]> data_;
  size_t size_ = 0;
};

}  // namespace gangline
