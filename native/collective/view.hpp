// An array as the engine sees it: an address, a dtype, a shape and strides. It owns nothing.
//
// The *bytes* of a view are its elements in C order and in this machine's byte order, whatever its
// layout in memory. Offsets and sizes count those bytes, and only they go on the wire, so members
// need not agree on layouts.
#pragma once

#include "base/arena.hpp"
#include "reduce/reducer.hpp"

namespace gangline {

inline constexpr size_t kMostAxes = 64;  // as in numpy

struct View {
  // Copies the shape and the strides into `arena`. Strides count bytes, and none means C order.
  View(Arena&, void* data, Dtype, std::span<const int64_t> shape,
       std::span<const int64_t> strides = {}, bool swapped = false);

  // An array with no axes counts as one row.
  int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  std::span<const int64_t> row_shape() const { return shape.subspan(!shape.empty()); }
  size_t row_size() const;

  // Copy between a part of the view's bytes and a buffer. The part is a whole number of elements.
  void read(size_t offset, Buffer into) const;
  void write(size_t offset, Bytes from) const;

  std::string describe() const;

  std::byte* data;
  Dtype dtype;
  bool swapped;            // it is stored in the other byte order
  bool contiguous = true;  // its bytes lie in memory just as they go on the wire
  bool writable = true;
  uint32_t index = 0;  // its place among the arrays that the caller gave
  size_t size;
  std::span<const int64_t> shape, strides;
};

bool same_shape(const View&, const View&);  // and the same dtype
bool same_rows(const View&, const View&);   // as above, except along axis 0
bool same_memory(const View&, const View&);

// Whether two elements of `targets` share memory, or one of them shares it with one of `sources`.
// The answer is exact, so the columns of one matrix do not overlap.
bool overlap(std::span<const View> targets, std::span<const View* const> sources, Arena&);

}  // namespace gangline
