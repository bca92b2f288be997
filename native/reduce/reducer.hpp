// Element-wise operators on raw memory. Buffers need no alignment, and `out` may be an input.
#pragma once

#include <array>
#include <string_view>

#include "base/basics.hpp"
#include "reduce/elements.hpp"

namespace gangline {

enum class Dtype : uint8_t {
  b8,
  i8,
  u8,
  i16,
  u16,
  i32,
  u32,
  i64,
  u64,
  f16,
  bf16,
  f32,
  f64,
  c64,
  c128
};

// Both are in the order of their enum, and the dtypes have numpy's names.
inline constexpr std::array<std::string_view, 15> kDtypeNames{
    "bool",   "int8",    "uint8",    "int16",   "uint16",  "int32",     "uint32",    "int64",
    "uint64", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};
inline constexpr std::array<std::string_view, 8> kOpNames{"sum", "mean", "prod", "min",
                                                          "max", "and",  "or",   "xor"};

inline size_t item_size(Dtype dtype) {
  constexpr std::array<uint8_t, kDtypeNames.size()> kSizes{1, 1, 1, 2, 2, 4, 4, 8,
                                                           8, 2, 2, 4, 8, 8, 16};
  return kSizes[size_t(dtype)];
}

struct Reducer {
  size_t item_size = 0;
  void (*merge)(std::byte* out, const std::byte* left, const std::byte* right, size_t bytes,
                Weights) = nullptr;
  // Turns the merged values of all `members` into the result.
  void (*finish)(Buffer, int members) = [](Buffer, int) {};

  explicit operator bool() const { return merge; }
};

// The result is false where the operator has no meaning for the dtype.
const Reducer& reducer_for(Dtype, Op);

// Between float32 and bfloat16, for compression. Narrowing rounds to the nearest even value.
void narrow_to_bf16(std::byte* out, const std::byte* in, size_t count);
void widen_from_bf16(std::byte* out, const std::byte* in, size_t count);

}  // namespace gangline
