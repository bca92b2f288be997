#include "transport/copier.hpp"

#include <algorithm>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace gangline {
namespace {

constexpr size_t kWorthTiming = 16 * KiB;
constexpr unsigned kTrialEvery = 32;
constexpr float kHandicap = 1.5;  // of going past the cache, since the reader pays for that too

void copy_past_cache(std::byte* to, Bytes from) {
  size_t at = 0;
#if defined(__x86_64__)
  at = -reinterpret_cast<uintptr_t>(to) % 64;
  std::copy_n(from.data(), at, to);
  for (; at + sizeof(__m128i) <= from.size(); at += sizeof(__m128i)) {
    _mm_stream_si128((__m128i*)(to + at), _mm_loadu_si128((const __m128i_u*)&from[at]));
  }
  _mm_sfence();
#endif
  std::ranges::copy(from.subspan(at), to + at);
}

}  // namespace

void Copier::copy(std::byte* to, Bytes from) {
  if (from.size() < kWorthTiming) return void(std::ranges::copy(from, to));
  const bool trial = ++copies_ % kTrialEvery == 0;
  const bool past_cache = (seconds_per_byte_[0] > kHandicap * seconds_per_byte_[1]) != trial;
  const auto start = Clock::now();
  past_cache ? copy_past_cache(to, from) : void(std::ranges::copy(from, to));
  const float sample = Seconds(Clock::now() - start).count() / from.size();
  // A copy that was interrupted must not count for much.
  float& estimate = seconds_per_byte_[past_cache];
  estimate = estimate == 0 ? sample : (3 * estimate + std::min(sample, 2 * estimate)) / 4;
}

}  // namespace gangline
