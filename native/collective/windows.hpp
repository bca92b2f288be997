// An all-reduce that stays on the GPUs of one host.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "collective/context.hpp"

namespace gangline {

inline constexpr size_t kWindow = 4 * kChunk;
inline constexpr size_t kWindowHandle = 80;

// The smallest all-reduce that uses windows. They have not run on a GPU, so they are off unless the
// private variable below is set, which it must be for all members or for none.
inline std::atomic<size_t> least_for_windows =
    std::getenv("_GANGLINE_CUDA_IPC") ? 1 * MiB : PTRDIFF_MAX;

// Reduces `operand`, a part of `call`, if every member can do so in this way. Otherwise it changes
// nothing, and returns false on every member.
bool all_reduce_in_windows(Context&, const Call&, Operand, Dtype);

}  // namespace gangline
