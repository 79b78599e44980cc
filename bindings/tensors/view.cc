#include "tensors/view.h"

#include <algorithm>
#include <array>

namespace sparsemla::python {
namespace {

constexpr auto kElementTypes = std::to_array<ElementType>({
    {"int32", kDLInt, 4, DType::kInt32},
    {"bfloat16", kDLBfloat, 2, DType::kBFloat16},
    {"float32", kDLFloat, 4, DType::kFloat32},
    {"uint8", kDLUInt, 1, DType::kUInt8},
    {"float8_e4m3fn", kDLFloat8_e4m3fn, 1, DType::kFloat8E4M3},
    {"float16", kDLFloat, 2, DType::kFloat16},
    {"int64", kDLInt, 8, DType::kInt64},
    {"bool", kDLBool, 1, DType::kBool},
    {"int8", kDLInt, 1, std::nullopt},
    {"uint32", kDLUInt, 4, std::nullopt},
    {"uint64", kDLUInt, 8, std::nullopt},
    {"float64", kDLFloat, 8, std::nullopt},
});

template <class Predicate>
const ElementType* find_first(Predicate matches) {
  const auto found = std::find_if(kElementTypes.begin(), kElementTypes.end(), matches);
  return found == kElementTypes.end() ? nullptr : &*found;
}

// The stride that `axis` has if it follows the next one without a gap.
int64_t packed_stride(const Tensor& tensor, int axis) {
  return axis + 1 == tensor.rank ? 1 : std::max<int64_t>(tensor.shape[axis + 1], 1) * tensor.strides[axis + 1];
}

}  // namespace

const ElementType* find_element_type(std::string_view name) {
  return find_first([&](const ElementType& type) { return type.name == name; });
}

const ElementType* find_element_type(DLDataType wanted) {
  return find_first([&](const ElementType& type) {
    return static_cast<uint8_t>(type.code) == wanted.code && type.bytes * 8 == wanted.bits && wanted.lanes == 1;
  });
}

const ElementType& element_type(DType dtype) {
  return *find_first([&](const ElementType& type) { return type.dtype == dtype; });
}

std::vector<int64_t> packed_strides(std::span<const int64_t> shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(shape[axis - 1], 1);
  }
  return strides;
}

void View::set_layout(std::span<const int64_t> shape, std::span<const int64_t> strides) {
  const int folded = std::max(static_cast<int>(shape.size()) - Tensor::kMaxRank, 0);
  if (folded > 0 && given_shape.empty()) {
    given_shape.assign(shape.begin(), shape.end());
    for (const int64_t stride : strides) given_byte_strides.push_back(stride * element_bytes);
  }
  tensor.rank = static_cast<int>(shape.size()) - folded;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = shape[folded + axis];
    tensor.strides[axis] = strides[folded + axis];
  }
  for (int axis = folded - 1; axis >= 0; --axis) {
    if (tensor.shape[0] == 1) {
      tensor.strides[0] = strides[axis];
    } else if (shape[axis] > 1 && strides[axis] != tensor.shape[0] * tensor.strides[0]) {
      strides_known = false;
    }
    tensor.shape[0] *= shape[axis];
  }

  const bool empty = elements() == 0;
  strides_known = strides_known || empty;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (empty || tensor.shape[axis] == 1) tensor.strides[axis] = packed_stride(tensor, axis);
  }
}

Tensor View::packed(void* address, DType dtype) const {
  Tensor result = tensor;
  result.data = address;
  result.dtype = dtype;
  for (int axis = result.rank - 1; axis >= 0; --axis) result.strides[axis] = packed_stride(result, axis);
  return result;
}

std::span<const int64_t> View::shape() const {
  return given_shape.empty() ? std::span(tensor.shape.data(), tensor.rank) : std::span(given_shape);
}

ops::Footprint View::footprint() const {
  if (!given_shape.empty()) return {tensor.data, given_shape, given_byte_strides, 1, element_bytes};
  return {tensor.data, shape(), std::span(tensor.strides.data(), tensor.rank), element_bytes, element_bytes};
}

int64_t View::elements() const {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= tensor.shape[axis];
  return count;
}

bool View::contiguous() const {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] != packed_stride(tensor, axis)) return false;
  }
  return strides_known;
}

bool View::repeats_elements() const {
  const auto end = tensor.strides.begin() + tensor.rank;
  return strides_known && std::find(tensor.strides.begin(), end, 0) != end;
}

bool View::rows_aligned(int alignment) const {
  if (!strides_known || (tensor.rank > 0 && tensor.strides[tensor.rank - 1] != 1)) return false;
  auto offsets = reinterpret_cast<uintptr_t>(tensor.data);
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) {
    if (tensor.shape[axis] > 1) offsets |= static_cast<uintptr_t>(tensor.strides[axis] * element_bytes);
  }
  return offsets % std::max(alignment, element_bytes) == 0;
}

}  // namespace sparsemla::python
