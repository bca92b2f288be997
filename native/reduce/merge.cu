// The GPU's kernels for an all-reduce through windows (see collective/windows.cpp).
//
// NVRTC compiles this after elements.hpp, once for each dtype and operator that a program uses. It
// defines DTYPE as one of the names below, and OP as the number of an Op.

namespace gangline {

using bool_format = Boolean;
using int8_format = AsStored<int8_t>;
using uint8_format = AsStored<uint8_t>;
using int16_format = AsStored<int16_t>;
using uint16_format = AsStored<uint16_t>;
using int32_format = AsStored<int32_t>;
using uint32_format = AsStored<uint32_t>;
using int64_format = AsStored<int64_t>;
using uint64_format = AsStored<uint64_t>;
using float16_format = Float16;
using bfloat16_format = Bfloat16;
using float32_format = AsStored<float>;
using float64_format = AsStored<double>;
using complex64_format = AsStored<Complex<float>>;
using complex128_format = AsStored<Complex<double>>;

template <class T>
T divided(T sum, int members) {
  return sum / static_cast<T>(members);
}

template <class T>
Complex<T> divided(Complex<T> sum, int members) {
  return {divided(sum.real, members), divided(sum.imag, members)};
}

// Merges one element of all windows. Like the host's ring, it rounds to the dtype after each step.
template <class Format, Op op>
auto merged(const char* const* windows, int members, int member, uint64_t offset) {
  using Stored = typename Format::Stored;
  constexpr bool divides = op == Op::mean && sizeof(Stored) > 2;  // as in reducer.cpp
  Stored result = *reinterpret_cast<const Stored*>(windows[member] + offset);
  for (int count = 1; count < members; ++count) {
    if (++member == members) member = 0;
    const Stored next = *reinterpret_cast<const Stored*>(windows[member] + offset);
    const Operator<divides ? Op::sum : op> apply({count, 1});
    result = Format::narrow(apply(Format::widen(result), Format::widen(next)));
  }
  if constexpr (divides) result = divided(result, members);
  return result;
}

// `table` has the address of each member's window, and then a Stretch for each row of the grid.
extern "C" __global__ void merge(char* own, const uint64_t* table, int members) {
  using Stored = DTYPE::Stored;
  const auto* windows = reinterpret_cast<const char* const*>(table);
  const uint64_t* stretch = table + members + 3 * blockIdx.y;
  const uint64_t end = stretch[0] + stretch[1], step = gridDim.x * blockDim.x * sizeof(Stored);
  const int first = stretch[2];
  uint64_t at = stretch[0] + (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(Stored);
  for (; at < end; at += step) {
    *reinterpret_cast<Stored*>(own + at) = merged<DTYPE, Op(OP)>(windows, members, first, at);
  }
}

// Reads a peer's memory in the way that `merge` does. A plain copy might take another route.
extern "C" __global__ void peek(char* target, const char* source) {
  target[threadIdx.x] = source[threadIdx.x];
}

}  // namespace gangline
