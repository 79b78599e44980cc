// Byte i of one array is byte j of another if the distance from the first array's start to the second one's end is a
// sum of their strides, each taken fewer times than its axis is long. That is a bounded knapsack, which is hard in
// general but takes a few steps for slices of one buffer.
#include "ops/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

namespace sparsemla::ops {
namespace {

// Stands for the multiples of `stride` up to `most` times it.
struct Term {
  int64_t stride;
  int64_t most;
};

// The sums that take one multiple from each of some terms.
class Sums {
 public:
  void add(int64_t stride, int64_t most) {
    if (stride != 0 && most > 0) terms_[count_++] = {std::abs(stride), most};
  }

  void add_axes(const Footprint& array) {
    for (size_t axis = 0; axis < array.shape.size(); ++axis) {
      if (array.shape[axis] > 1) add(array.strides[axis] * array.stride_bytes, array.shape[axis] - 1);
    }
  }

  bool contain(int64_t target) {
    merge_terms();
    return target >= 0 && search(count_, target);
  }

 private:
  static constexpr int kMostTerms = 128;  // An array has under 2^63 elements, so at most 62 axes longer than 1.

  // Sorts by stride, and joins a term to the one below it if together they leave out no multiple of the lower stride.
  void merge_terms() {
    std::sort(terms_.begin(), terms_.begin() + count_, [](Term a, Term b) { return a.stride < b.stride; });
    int kept = 0;
    for (const Term term : std::span(terms_.data(), count_)) {
      Term* const below = kept > 0 ? &terms_[kept - 1] : nullptr;
      if (below != nullptr && term.stride <= (below->most + 1) * below->stride && term.stride % below->stride == 0) {
        below->most += term.most * (term.stride / below->stride);
      } else {
        terms_[kept++] = term;
      }
    }
    count_ = kept;
    reach_[0] = 0;
    for (int index = 0; index < count_; ++index) {
      reach_[index + 1] = reach_[index] + terms_[index].stride * terms_[index].most;
    }
  }

  // Whether the first `count` terms have the sum `target`.
  bool search(int count, int64_t target) {
    if (count == 0) return target == 0;
    if (--steps_left_ < 0) return true;
    int64_t divisor = 0;  // The terms from `index` on add a multiple of this, so those below must add the remainder.
    for (int index = count - 1; index >= 0; --index) {
      divisor = std::gcd(divisor, terms_[index].stride);
      if (target % divisor > reach_[index]) return false;
    }
    const Term top = terms_[count - 1];
    for (int64_t times = std::min(top.most, target / top.stride); times >= 0; --times) {
      const int64_t rest = target - times * top.stride;
      if (rest > reach_[count - 1]) break;
      if (search(count - 1, rest)) return true;
    }
    return false;
  }

  std::array<Term, kMostTerms> terms_;
  std::array<int64_t, kMostTerms + 1> reach_;  // The largest sum of the terms below each index.
  int count_ = 0;
  int steps_left_ = 1 << 20;
};

// The addresses of an array's first and last bytes.
struct Bounds {
  bool meet(Bounds other) const { return first <= other.last && other.first <= last; }

  int64_t first;
  int64_t last;
};

constexpr Bounds kEmpty{INT64_MAX, INT64_MIN};

Bounds bounds_of(const Footprint& array) {
  if (array.element_bytes == 0) return kEmpty;
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(array.data));
  Bounds bounds{address, address + array.element_bytes - 1};
  for (size_t axis = 0; axis < array.shape.size(); ++axis) {
    if (array.shape[axis] == 0) return kEmpty;
    const int64_t distance = (array.shape[axis] - 1) * array.strides[axis] * array.stride_bytes;
    bounds.first += std::min<int64_t>(distance, 0);
    bounds.last += std::max<int64_t>(distance, 0);
  }
  return bounds;
}

// Whether two elements that first differ in their index on `axis` share a byte. Only the difference matters, so this
// compares the slice at index 0 with the later ones.
bool slices_overlap(const Footprint& array, size_t axis, int64_t stride, int64_t slice_bytes) {
  const Footprint slice{array.data, array.shape.subspan(axis + 1), array.strides.subspan(axis + 1), array.stride_bytes,
                        array.element_bytes};
  Sums sums;
  sums.add_axes(slice);
  sums.add_axes(slice);
  sums.add(1, 2 * (array.element_bytes - 1));
  sums.add(stride, array.shape[axis] - 2);
  return sums.contain(slice_bytes - 1 - stride);
}

}  // namespace

bool overlap(const Footprint& a, const Footprint& b) {
  if (!bounds_of(a).meet(bounds_of(b))) return false;
  Sums sums;
  sums.add_axes(a);
  sums.add_axes(b);
  sums.add(1, a.element_bytes + b.element_bytes - 2);
  return sums.contain(bounds_of(b).last - bounds_of(a).first);
}

bool overlaps_itself(const Footprint& footprint) {
  if (std::ranges::find(footprint.shape, 0) != footprint.shape.end()) return false;
  int64_t slice_bytes = footprint.element_bytes;  // From the first byte to the last, over the axes after `axis`.
  for (size_t axis = footprint.shape.size(); axis-- > 0;) {
    if (footprint.shape[axis] == 1) continue;
    const int64_t stride = std::abs(footprint.strides[axis]) * footprint.stride_bytes;
    if (stride < slice_bytes && slices_overlap(footprint, axis, stride, slice_bytes)) return true;
    slice_bytes += (footprint.shape[axis] - 1) * stride;
  }
  return false;
}

bool same_elements(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.device != b.device || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis])) return false;
  }
  return true;
}

void OverlapCheck::mark_written(const Tensor& tensor) {
  for (Entry& entry : std::span(entries_, count_)) {
    if (entry.footprint.shape.data() == tensor.shape.data()) entry.written = true;
  }
}

std::optional<std::string> OverlapCheck::complaint() const {
  std::array<Bounds, kCapacity> bounds;
  for (size_t index = 0; index < count_; ++index) bounds[index] = bounds_of(entries_[index].footprint);
  for (size_t index = 0; index < count_; ++index) {
    const auto& [name, footprint, written] = entries_[index];
    if (!written) continue;
    if (overlaps_itself(footprint)) {
      return concatenate(name, " overlaps itself, but the call writes to it, so its elements must lie apart");
    }
    for (size_t other = 0; other < count_; ++other) {
      if (other == index || !bounds[index].meet(bounds[other]) || !overlap(footprint, entries_[other].footprint))
        continue;
      return concatenate(name, " overlaps ", entries_[other].name,
                         ", but the call writes to it, so it must share no memory");
    }
  }
  return std::nullopt;
}

}  // namespace sparsemla::ops
