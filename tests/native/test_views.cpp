// Random views of one buffer, compared with a list of the addresses of all their bytes.
#include <numeric>
#include <random>

#include "harness.hpp"

namespace gangline {
namespace {

constexpr int64_t kMemory = 4096;

// Strides may be negative, zero, or no multiple of the item's size.
View random_view(Arena& arena, std::byte* memory, std::mt19937& random) {
  constexpr Dtype kDtypes[] = {Dtype::u8, Dtype::f16, Dtype::f32, Dtype::c64, Dtype::c128};
  const Dtype dtype = kDtypes[random() % std::size(kDtypes)];
  const int64_t unit = random() % 4 ? item_size(dtype) : 1;
  std::vector<int64_t> shape(random() % 4), strides;
  for (int64_t& length : shape) {
    length = random() % 20 ? 1 + random() % 4 : 0;
    strides.push_back(unit * (int64_t(random() % 19) - 9));
  }
  if (random() % 4 == 0) strides.clear();
  std::byte* data = memory + kMemory / 2 + unit * (random() % (256 / unit));
  return View(arena, data, dtype, shape, strides, random() % 4 == 0);
}

// Where each of the view's bytes lies, in the order in which they go on the wire.
std::vector<std::byte*> addresses_of(const View& view) {
  const size_t item = item_size(view.dtype), number = view.dtype >= Dtype::c64 ? item / 2 : item;
  std::vector<std::byte*> addresses;
  for (size_t element = 0; element < view.size / item; ++element) {
    std::byte* at = view.data;
    for (int64_t axis = view.shape.size(), rest = element; axis--; rest /= view.shape[axis]) {
      at += rest % view.shape[axis] * view.strides[axis];
    }
    for (size_t i = 0; i < item; ++i)
      addresses.push_back(at + (view.swapped ? i ^ (number - 1) : i));
  }
  return addresses;
}

}  // namespace

TEST(the_overlap_check_is_exact) {
  std::mt19937 random(1);
  std::vector<std::byte> memory(kMemory);
  constexpr int kRounds = 20'000;
  int overlaps = 0;
  for (int round = 0; round < kRounds; ++round) {
    Arena arena;
    std::vector<View> targets, sources;
    for (int n = 1 + random() % 2; n--;) targets.push_back(random_view(arena, &memory[0], random));
    for (int n = random() % 3; n--;) sources.push_back(random_view(arena, &memory[0], random));

    std::vector<bool> written(kMemory);
    std::vector<const View*> read;
    bool shared = false;
    for (const View& view : targets) {
      for (std::byte* at : addresses_of(view)) {
        shared |= written[at - &memory[0]];
        written[at - &memory[0]] = true;
      }
    }
    for (const View& view : sources) {
      read.push_back(&view);
      for (std::byte* at : addresses_of(view)) shared |= written[at - &memory[0]];
    }
    EXPECT(overlap(targets, read, arena) == shared);
    overlaps += shared;
  }
  EXPECT(overlaps > kRounds / 5 && overlaps < kRounds * 4 / 5);
}

TEST(any_part_of_any_view_is_read_and_written_in_c_order) {
  std::mt19937 random(2);
  std::vector<std::byte> memory(kMemory);
  for (std::byte& byte : memory) byte = std::byte(random());
  for (int round = 0; round < 5000; ++round) {
    Arena arena;
    const View view = random_view(arena, &memory[0], random);
    const std::vector<std::byte*> addresses = addresses_of(view);
    const size_t item = item_size(view.dtype), first = random() % (view.size / item + 1) * item;
    std::vector<std::byte> part(random() % ((view.size - first) / item + 1) * item);
    view.read(first, part);
    for (size_t i = 0; i < part.size(); ++i) EXPECT(part[i] == *addresses[first + i]);

    if (overlap({&view, 1}, {}, arena)) continue;
    std::vector<std::byte> expected = memory;
    for (size_t i = 0; i < part.size(); ++i) {
      expected[addresses[first + i] - &memory[0]] = part[i] = std::byte(random());
    }
    view.write(first, part);
    EXPECT(memory == expected);
  }
}

}  // namespace gangline
