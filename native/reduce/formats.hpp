// How each dtype is stored, and the type in which it is computed.
#pragma once

#include <bit>
#include <cstring>

#include "base/basics.hpp"

namespace gangline {

template <class T>
struct Complex {
  T real, imag;
};

template <class T>
struct AsStored {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

struct Boolean {
  using Stored = uint8_t;
  static uint8_t widen(uint8_t value) { return value != 0; }
  static uint8_t narrow(uint8_t value) { return value; }
};

struct Bfloat16 {
  using Stored = uint16_t;
  static float widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (value != value ? bits | 0x400000 : rounded) >> 16;
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static float widen(uint16_t bits) {
    const uint32_t size = bits & 0x7fff;
    uint32_t wide = (size << 13) + (size >= 0x7c00 ? 2 * kRebias : kRebias);
    if (size < 0x400) wide = std::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24f);
    return std::bit_cast<float>(wide | (bits & 0x8000u) << 16);
  }

  static uint16_t narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t size = bits & 0x7fffffff;
    uint32_t half = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // Next to 0.5, floats are as far apart as subnormal halves, so the addition does the rounding.
    if (size < 0x38800000)
      half = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5f) & 0x7ff;
    if (size >= 0x47800000) half = 0x7c00;
    if (size > 0x7f800000) half = 0x7e00 | (size >> 13 & 0x3ff);
    return half | (bits >> 16 & 0x8000);
  }
};

template <class Format>
auto load(const std::byte* array, size_t index) {
  typename Format::Stored value;
  std::memcpy(&value, array + index * sizeof value, sizeof value);
  return Format::widen(value);
}

template <class Format, class Value>
void store(std::byte* array, size_t index, Value wide) {
  const typename Format::Stored value = Format::narrow(wide);
  std::memcpy(array + index * sizeof value, &value, sizeof value);
}

}  // namespace gangline
