#include <cmath>

#include "harness.hpp"
#include "reduce/elements.hpp"

namespace gangline {

TEST(the_keyed_hash_is_siphash) {
  // The published value for key 00..0f and message 00..07.
  const Secret key{0x0706050403020100, 0x0f0e0d0c0b0a0908};
  EXPECT(keyed_hash(key, {key.data(), 1}) == 0x93f5f5799a932462);
}

// The portable conversions, which a processor with F16C uses only for the last few elements.
template <class Format>
void check_rounding(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const float low = Format::widen(bits), high = Format::widen(bits + 1);
    EXPECT(low < high && Format::narrow(low) == bits && Format::narrow(-low) == (bits | 0x8000));
    const float step = std::isinf(high) ? low - Format::widen(bits - 1) : high - low;
    const float middle = low + step / 2;
    EXPECT(Format::narrow(middle) == bits + bits % 2);
    EXPECT(Format::narrow(std::nextafter(middle, 0.f)) == bits);
    EXPECT(Format::narrow(std::nextafter(middle, high)) == bits + 1);
  }
  EXPECT(std::isnan(Format::widen(Format::narrow(NAN))));
}

TEST(half_precision_rounds_to_the_nearest_even_value) {
  EXPECT(Float16::widen(0x3c00) == 1 && Bfloat16::widen(0x3f80) == 1);
  check_rounding<Float16>(0x7c00);
  check_rounding<Bfloat16>(0x7f80);
}

TEST(every_kernel_takes_unaligned_memory) {
  std::vector<std::byte> left(1 + 16 * 37, std::byte{0xc1}), right(left.size(), std::byte{0x7f});
  for (size_t dtype = 0; dtype < kDtypeNames.size(); ++dtype) {
    for (size_t op = 0; op < kOpNames.size(); ++op) {
      const Reducer& reducer = reducer_for(Dtype(dtype), Op(op));
      if (!reducer) continue;
      std::vector<std::byte> apart(left.size()), in_place = left;
      reducer.merge(&apart[1], &left[1], &right[1], left.size() - 1, {1, 2});
      reducer.merge(&in_place[1], &in_place[1], &right[1], left.size() - 1, {1, 2});
      EXPECT(std::equal(apart.begin() + 1, apart.end(), in_place.begin() + 1));
    }
  }
}

}  // namespace gangline
