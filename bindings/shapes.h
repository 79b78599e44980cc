// Sizes that results are made of. The C++ API reports a wrong input before it looks at any result.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/head_shape.h"
#include "sparsemla/cache.h"

namespace sparsemla::python {

// The size of an axis, or 0 if there is none.
inline int64_t extent(const Tensor& tensor, int axis) { return axis < tensor.rank ? tensor.shape[axis] : 0; }

// All axes but the last of `object`, which `tensor` is the view of.
std::vector<int64_t> leading_shape(nanobind::handle object, const Tensor& tensor);

inline int64_t expanded_columns(int64_t pools, int kpool, bool tail) { return pools * kpool + (tail ? kpool - 1 : 0); }

// The channels of an entry, and how many of them are attention's value; or those of a key and of its value.
// Both are 0 for a wrong cache.
HeadShape head_shape_of(const PagedCache& cache);

// The same from what is known of a fake tensor: the name of its type, and the length of its last axis.
std::pair<int, int> entry_widths(std::string_view format, std::string_view dtype, int64_t row, bool separate_scales);

}  // namespace sparsemla::python
