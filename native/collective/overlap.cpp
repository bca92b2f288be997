// Finds arrays that share memory. A call that wrote to such arrays would give results that depend
// on the order of its writes, and so differ between members.
//
// Most arrays lie in address ranges of their own, and sorting the ranges shows that. Only where
// ranges interleave, as those of a matrix's columns do, is each element marked in a bitmap. That
// costs about as much as copying those arrays once, however many of them there are.
#include <algorithm>
#include <bitset>
#include <numeric>
#include <unordered_map>

#include "collective/view.hpp"

namespace gangline {
namespace {

struct Extent {
  intptr_t low, high;
  const View* view;
  bool written;
};

Extent extent_of(const View& view, bool written) {
  const auto start = reinterpret_cast<intptr_t>(view.data);
  if (view.contiguous) return {start, start + intptr_t(view.size), &view, written};
  Extent extent{start, start + intptr_t(item_size(view.dtype)), &view, written};
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    const intptr_t reach = (view.shape[axis] - 1) * view.strides[axis];
    (reach < 0 ? extent.low : extent.high) += reach;
  }
  return extent;
}

// True if each axis steps over all that the shorter strides reach, as in any slice or transpose.
bool plainly_distinct(const View& view) {
  if (view.contiguous) return true;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] > 1) axes.emplace_back(std::abs(view.strides[axis]), view.shape[axis]);
  }
  std::ranges::sort(axes);
  int64_t reach = item_size(view.dtype);
  for (auto [stride, length] : axes) {
    if (stride < reach) return false;
    reach += (length - 1) * stride;
  }
  return true;
}

// One bit for each `grain` bytes. Pages are made on demand, since the arrays may be far apart.
class Bitmap {
 public:
  Bitmap(intptr_t base, int64_t grain) : base_(base), grain_(grain) {}

  // Returns true if an element of the view meets a mark. Marks the elements if `written`.
  bool meets(const View& view, bool written) {
    return meets(view, 0, (reinterpret_cast<intptr_t>(view.data) - base_) / grain_, written);
  }

 private:
  static constexpr size_t kPage = 4096;

  bool meets(const View& view, size_t axis, int64_t bit, bool written) {
    if (axis == view.shape.size()) {
      for (int64_t bytes = item_size(view.dtype); bytes > 0; bytes -= grain_, ++bit) {
        if (!page_ || size_t(bit) / kPage != page_number_) {
          page_ = &pages_[page_number_ = size_t(bit) / kPage];
        }
        if ((*page_)[bit % kPage]) return true;
        (*page_)[bit % kPage] = written;
      }
      return false;
    }
    const int64_t step = view.strides[axis] / grain_;
    const int64_t length = step == 0 && !written ? 1 : view.shape[axis];
    for (int64_t i = 0; i < length; ++i) {
      if (meets(view, axis + 1, bit + i * step, written)) return true;
    }
    return false;
  }

  const intptr_t base_;
  const int64_t grain_;
  std::unordered_map<size_t, std::bitset<kPage>> pages_;
  std::bitset<kPage>* page_ = nullptr;
  size_t page_number_ = 0;
};

// `cluster` is a run of arrays whose address ranges interleave, in the order of their addresses.
bool overlap_within(std::span<const Extent> cluster) {
  if (cluster.size() == 1 && plainly_distinct(*cluster[0].view)) return false;
  if (std::ranges::none_of(cluster, &Extent::written)) return false;
  int64_t grain = 0;
  for (const Extent& extent : cluster) {
    grain = std::gcd(std::gcd(grain, item_size(extent.view->dtype)), extent.low - cluster[0].low);
    for (int64_t stride : extent.view->strides) grain = std::gcd(grain, stride);
  }
  Bitmap bitmap(cluster[0].low, grain);
  for (bool written : {true, false}) {
    for (const Extent& extent : cluster) {
      if (extent.written == written && bitmap.meets(*extent.view, written)) return true;
    }
  }
  return false;
}

}  // namespace

bool overlap(std::span<const View> targets, std::span<const View* const> sources, Arena& arena) {
  if (targets.size() == 1 && sources.empty() && targets[0].contiguous) return false;
  ArenaVector<Extent> extents(&arena);
  extents.reserve(targets.size() + sources.size());
  for (const View& view : targets) {
    if (view.size) extents.push_back(extent_of(view, true));
  }
  for (const View* view : sources) {
    if (view->size) extents.push_back(extent_of(*view, false));
  }
  std::ranges::sort(extents, {}, &Extent::low);
  for (size_t first = 0, next; first < extents.size(); first = next) {
    intptr_t high = extents[first].high;
    for (next = first + 1; next < extents.size() && extents[next].low < high; ++next) {
      high = std::max(high, extents[next].high);
    }
    if (overlap_within(std::span(extents).subspan(first, next - first))) return true;
  }
  return false;
}

}  // namespace gangline
