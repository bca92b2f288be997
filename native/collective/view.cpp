#include "collective/view.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "member/signature.hpp"

namespace gangline {
namespace {

template <size_t kItem>
void copy_items(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + i * to_stride, from + i * from_stride, kItem);
}

// Copies `count` elements of the view's dtype, and changes their byte order if the view needs that.
void copy_run(const View& view, std::byte* to, int64_t to_stride, const std::byte* from,
              int64_t from_stride, int64_t count) {
  const int64_t item = item_size(view.dtype);
  if (to_stride == item && from_stride == item) {
    std::memcpy(to, from, count * item);
  } else {
    constexpr std::array kCopies{copy_items<1>, copy_items<2>, copy_items<4>, copy_items<8>,
                                 copy_items<16>};
    kCopies[std::countr_zero(size_t(item))](to, to_stride, from, from_stride, count);
  }
  if (!view.swapped) return;
  const int64_t number = view.dtype >= Dtype::c64 ? item / 2 : item;
  for (int64_t i = 0; i < count; ++i) {
    for (std::byte* at = to + i * to_stride; at < to + i * to_stride + item; at += number) {
      std::reverse(at, at + number);
    }
  }
}

// Visits a part of the view's bytes as runs along its last axis: `visit(address, stride, count,
// done)`, where `done` is how many bytes the earlier runs held.
template <class Visit>
void walk(const View& view, size_t offset, size_t size, Visit visit) {
  const int64_t item = item_size(view.dtype);
  int last = int(view.shape.size()) - 1;
  while (last >= 0 && view.shape[last] == 1) --last;
  if (last < 0) return visit(view.data, item, 1, 0);

  std::array<int64_t, kMostAxes> index;
  int64_t at = 0;
  for (int64_t axis = last, rest = offset / item; axis >= 0; rest /= view.shape[axis--]) {
    index[axis] = rest % view.shape[axis];
    at += index[axis] * view.strides[axis];
  }
  for (size_t done = 0; done < size;) {
    const int64_t count = std::min<int64_t>(view.shape[last] - index[last], (size - done) / item);
    visit(view.data + at, view.strides[last], count, done);
    done += count * item;
    at -= std::exchange(index[last], 0) * view.strides[last];
    for (int axis = last - 1; axis >= 0; --axis) {
      at += view.strides[axis];
      if (++index[axis] < view.shape[axis]) break;
      at -= std::exchange(index[axis], 0) * view.strides[axis];
    }
  }
}

}  // namespace

View::View(Arena& arena, void* address, Dtype type, std::span<const int64_t> lengths,
           std::span<const int64_t> steps, bool other_order)
    : data(static_cast<std::byte*>(address)),
      dtype(type),
      swapped(other_order),
      size(item_size(type)) {
  const size_t axes = lengths.size();
  auto* numbers = static_cast<int64_t*>(arena.allocate(2 * axes * sizeof(int64_t)));
  for (size_t axis = axes; axis-- > 0;) {
    numbers[axis] = lengths[axis];
    numbers[axes + axis] = steps.empty() || lengths[axis] == 1 ? int64_t(size) : steps[axis];
    contiguous &= numbers[axes + axis] == int64_t(size);
    size *= lengths[axis];
  }
  contiguous = size == 0 || (contiguous && !swapped);
  shape = {numbers, axes};
  strides = {numbers + axes, axes};
}

size_t View::row_size() const {
  size_t bytes = item_size(dtype);
  for (int64_t length : row_shape()) bytes *= length;
  return bytes;
}

void View::read(size_t offset, Buffer into) const {
  if (into.empty()) return;
  if (contiguous) return void(std::memcpy(into.data(), data + offset, into.size()));
  walk(*this, offset, into.size(), [&](std::byte* at, int64_t stride, int64_t count, size_t done) {
    copy_run(*this, &into[done], item_size(dtype), at, stride, count);
  });
}

void View::write(size_t offset, Bytes from) const {
  if (from.empty()) return;
  if (contiguous) return void(std::memcpy(data + offset, from.data(), from.size()));
  walk(*this, offset, from.size(), [&](std::byte* at, int64_t stride, int64_t count, size_t done) {
    copy_run(*this, at, stride, &from[done], item_size(dtype), count);
  });
}

std::string View::describe() const { return describe_array(dtype, shape); }

bool same_shape(const View& a, const View& b) {
  return a.dtype == b.dtype && std::ranges::equal(a.shape, b.shape);
}

bool same_rows(const View& a, const View& b) {
  return a.dtype == b.dtype && std::ranges::equal(a.row_shape(), b.row_shape());
}

bool same_memory(const View& a, const View& b) {
  return a.data == b.data && a.swapped == b.swapped && same_shape(a, b) &&
         std::ranges::equal(a.strides, b.strides);
}

}  // namespace gangline
