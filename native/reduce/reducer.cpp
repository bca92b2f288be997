#include "reduce/reducer.hpp"

#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#define GANGLINE_WIDE [[gnu::target("avx2,f16c")]]
#else
#define GANGLINE_WIDE
#endif

// An output is either one of the inputs or apart from both, so iterations are independent.
#if defined(__clang__)
#define GANGLINE_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define GANGLINE_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace gangline {
namespace {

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

template <class Format, Op op>
[[gnu::always_inline]] inline void merge_loop(std::byte* out, const std::byte* left,
                                              const std::byte* right, size_t bytes,
                                              Weights weights) {
  const Operator<op> apply(weights);
  const size_t count = bytes / sizeof(typename Format::Stored);
  GANGLINE_INDEPENDENT
  for (size_t i = 0; i < count; ++i) {
    store<Format>(out, i, apply(load<Format>(left, i), load<Format>(right, i)));
  }
}

template <class Format, Op op>
void merge(std::byte* out, const std::byte* left, const std::byte* right, size_t bytes,
           Weights weights) {
  merge_loop<Format, op>(out, left, right, bytes, weights);
}

// The same loop for processors with 256-bit vectors, which also convert float16 in hardware.
template <class Format, Op op>
GANGLINE_WIDE void merge_wide(std::byte* out, const std::byte* left, const std::byte* right,
                              size_t bytes, Weights weights) {
  size_t at = 0;
#if defined(__x86_64__)
  if constexpr (std::is_same_v<Format, Float16>) {
    const Operator<op> apply(weights);
    for (; at + sizeof(__m128i) <= bytes; at += sizeof(__m128i)) {
      float a[8], b[8];
      _mm256_storeu_ps(a, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u*)(left + at))));
      _mm256_storeu_ps(b, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u*)(right + at))));
#pragma GCC unroll 1
      for (int i = 0; i < 8; ++i) a[i] = apply(a[i], b[i]);
      _mm_storeu_si128((__m128i_u*)(out + at),
                       _mm256_cvtps_ph(_mm256_loadu_ps(a), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  merge_loop<Format, op>(out + at, left + at, right + at, bytes - at, weights);
}

bool has_wide_vectors() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx2");  // every such processor has F16C too
#else
  return false;
#endif
}

template <class T>
void divide(Buffer data, int members) {
  for (size_t i = 0; i < data.size() / sizeof(T); ++i) {
    store<AsStored<T>>(data.data(), i, load<AsStored<T>>(data.data(), i) / static_cast<T>(members));
  }
}

using Row = std::array<Reducer, kOpNames.size()>;

template <class Format, Op... ops>
Row row_of() {
  Row row;
  ((row[size_t(ops)] = {sizeof(typename Format::Stored),
                        has_wide_vectors() ? merge_wide<Format, ops> : merge<Format, ops>}),
   ...);
  return row;
}

template <class T>
Row integer_row() {
  return row_of<AsStored<T>, Op::sum, Op::prod, Op::min, Op::max, Op::bit_and, Op::bit_or,
                Op::bit_xor>();
}

template <class Format>
Row half_row() {
  return row_of<Format, Op::sum, Op::mean, Op::prod, Op::min, Op::max>();
}

// The mean of full-precision numbers is their sum, divided once.
template <class T, class Real = T>
Row float_row() {
  Row row = row_of<AsStored<T>, Op::sum, Op::prod, Op::min, Op::max>();
  row[size_t(Op::mean)] = {sizeof(T), row[size_t(Op::sum)].merge, divide<Real>};
  return row;
}

}  // namespace

const Reducer& reducer_for(Dtype dtype, Op op) {
  static const std::array<Row, kDtypeNames.size()> table{
      row_of<Boolean, Op::prod, Op::min, Op::max, Op::bit_and, Op::bit_or, Op::bit_xor>(),
      integer_row<int8_t>(),
      integer_row<uint8_t>(),
      integer_row<int16_t>(),
      integer_row<uint16_t>(),
      integer_row<int32_t>(),
      integer_row<uint32_t>(),
      integer_row<int64_t>(),
      integer_row<uint64_t>(),
      half_row<Float16>(),
      half_row<Bfloat16>(),
      float_row<float>(),
      float_row<double>(),
      float_row<Complex<float>, float>(),
      float_row<Complex<double>, double>()};
  return table[size_t(dtype)][size_t(op)];
}

void narrow_to_bf16(std::byte* out, const std::byte* in, size_t count) {
  GANGLINE_INDEPENDENT
  for (size_t i = 0; i < count; ++i) store<Bfloat16>(out, i, load<AsStored<float>>(in, i));
}

void widen_from_bf16(std::byte* out, const std::byte* in, size_t count) {
  GANGLINE_INDEPENDENT
  for (size_t i = 0; i < count; ++i) store<AsStored<float>>(out, i, load<Bfloat16>(in, i));
}

}  // namespace gangline
