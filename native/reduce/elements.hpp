// The arithmetic on single elements: how each dtype is stored, the type in which it is computed,
// and the operators.
//
// The host's loops (reducer.cpp) and the GPU's kernel (merge.cu) are both made from this file, so
// that they give the same bits. The GPU's compiler, NVRTC, has no standard library.
#pragma once

namespace gangline {

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;

template <class To, class From>
To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

enum class Op : uint8_t { sum, mean, prod, min, max, bit_and, bit_or, bit_xor };

// How many members each operand stands for. A half-precision mean travels as a running mean, so
// that it cannot overflow, and needs them.
struct Weights {
  int left, right;
};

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
  static float widen(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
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
    if (size < 0x400) wide = bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24f);
    return bit_cast<float>(wide | (bits & 0x8000u) << 16);
  }

  static uint16_t narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t size = bits & 0x7fffffff;
    uint32_t half = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // Next to 0.5, floats are as far apart as subnormal halves, so the addition does the rounding.
    if (size < 0x38800000) half = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) & 0x7ff;
    if (size >= 0x47800000) half = 0x7c00;
    if (size > 0x7f800000) half = 0x7e00 | (size >> 13 & 0x3ff);
    return half | (bits >> 16 & 0x8000);
  }
};

template <class T>
concept Integer = requires(T value) { value % value; };

// One operator on one pair of values, with numpy's rules: integers wrap, NaN spreads through min
// and max, and complex numbers are ordered by their real part first.
template <Op op>
struct Operator {
  float left_share, right_share;

  explicit Operator(Weights weights)
      : left_share(static_cast<float>(weights.left) / (weights.left + weights.right)),
        right_share(static_cast<float>(weights.right) / (weights.left + weights.right)) {}

  template <Integer T>
  T operator()(T a, T b) const {
    if constexpr (op == Op::sum) return static_cast<uint64_t>(a) + static_cast<uint64_t>(b);
    if constexpr (op == Op::prod) return static_cast<uint64_t>(a) * static_cast<uint64_t>(b);
    if constexpr (op == Op::min) return a < b ? a : b;
    if constexpr (op == Op::max) return a > b ? a : b;
    if constexpr (op == Op::bit_and) return a & b;
    if constexpr (op == Op::bit_or) return a | b;
    if constexpr (op == Op::bit_xor) return a ^ b;
  }

  template <class T>
  T operator()(T a, T b) const {
    if constexpr (op == Op::sum) return a + b;
    if constexpr (op == Op::mean) return a * left_share + b * right_share;
    if constexpr (op == Op::prod) return a * b;
    if constexpr (op == Op::min) return ((a < b) | (a != a)) ? a : b;
    if constexpr (op == Op::max) return ((a > b) | (a != a)) ? a : b;
  }

  template <class T>
  Complex<T> operator()(Complex<T> a, Complex<T> b) const {
    if constexpr (op == Op::sum) return {a.real + b.real, a.imag + b.imag};
    if constexpr (op == Op::prod) {
      return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
    }
    if (a.real != a.real || a.imag != a.imag) return a;
    if (b.real != b.real || b.imag != b.imag) return b;
    const bool less = a.real < b.real || (a.real == b.real && a.imag < b.imag);
    return less == (op == Op::min) ? a : b;
  }
};

}  // namespace gangline
