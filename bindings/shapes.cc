#include "shapes.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "formats/formats.h"
#include "tensors/view.h"

namespace sparsemla::python {

namespace nb = nanobind;

// At the highest rank `tensor` may have had some axes folded, so the object is asked.
std::vector<int64_t> leading_shape(nb::handle object, const Tensor& tensor) {
  auto shape = tensor.rank < Tensor::kMaxRank ? std::vector(tensor.shape.begin(), tensor.shape.begin() + tensor.rank)
                                              : nb::cast<std::vector<int64_t>>(object.attr("shape"));
  if (!shape.empty()) shape.pop_back();
  return shape;
}

HeadShape head_shape_of(const PagedCache& cache) {
  int width = 0;
  if (!cache_width(cache, width).ok()) return {};
  if (cache.values.given()) return {width, static_cast<int32_t>(extent(cache.values, 3))};
  HeadShape shape{width, 0};
  formats::for_each_variant([&](const FormatSpec& spec, const FormatVariant& variant) {
    if (spec.format == cache.format && variant.layout.width() == width) shape = variant.layout.head_shape();
  });
  return shape;
}

std::pair<int, int> entry_widths(std::string_view format, std::string_view dtype, int64_t row, bool separate_scales) {
  constexpr int64_t kPageSize = 64;  // Any that every format takes.
  const ElementType* type = find_element_type(dtype);
  const DType element = type != nullptr ? type->dtype.value_or(DType::kUInt8) : DType::kUInt8;
  PagedCache cache{.data = Tensor::contiguous(nullptr, element, {0, kPageSize, row})};
  if (!parse_format(format, cache.format).ok()) return {0, 0};
  if (separate_scales) {
    const Layout& layout = std::ranges::find(formats::kAll, cache.format, &FormatSpec::format)->variants[0].layout;
    cache.scales = layout.scales.type == ScaleType::kFloat32
                       ? Tensor::contiguous(nullptr, DType::kFloat32, {0, kPageSize})
                       : Tensor::contiguous(nullptr, DType::kUInt8, {0, kPageSize, layout.groups()});
  }
  const HeadShape shape = head_shape_of(cache);
  return {shape.key_width, shape.value_width};
}

}  // namespace sparsemla::python
