// An all-reduce that stays on the GPUs of one host.
#pragma once

#include <atomic>

#include "collective/context.hpp"

namespace gangline {

inline constexpr size_t kWindow = 4 * kChunk;
inline constexpr size_t kWindowHandle = 80;

// Below this size, the trip through host memory is as fast. Tests and the benchmark change it.
inline std::atomic<size_t> least_for_windows = 1 * MiB;

// Reduces `operand`, a part of `call`, if every member can do so in this way. Otherwise it changes
// nothing, and returns false on every member.
bool all_reduce_in_windows(Context&, const Call&, Operand, Dtype);

}  // namespace gangline
