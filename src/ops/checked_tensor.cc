#include "ops/checked_tensor.h"

#include <algorithm>

namespace sparsemla::ops {

bool is_empty(const Tensor& tensor) {
  return std::any_of(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, [](int64_t size) { return size == 0; });
}

void* CheckedTensor::address() const {
  alignas(256) static std::byte never_accessed;
  if (tensor_ == nullptr) return nullptr;
  return tensor_->data == nullptr || is_empty(*tensor_) ? &never_accessed : tensor_->data;
}

int64_t CheckedTensor::stride(int axis) const {
  if (tensor_ == nullptr || is_empty(*tensor_)) return 0;
  if (axis == tensor_->rank - 1) return 1;
  return tensor_->shape[axis] > 1 ? tensor_->strides[axis] : tensor_->shape[axis + 1] * stride(axis + 1);
}

int64_t CheckedTensor::byte_stride(int axis) const {
  return tensor_ == nullptr ? 0 : stride(axis) * size_of(tensor_->dtype);
}

AnyRows CheckedTensor::any_rows() const {
  if (tensor_ == nullptr) return {};
  AnyRows rows{.data = pointer<std::byte>(), .dtype = tensor_->dtype};
  for (int axis = 0; axis + 1 < tensor_->rank; ++axis) rows.strides[axis] = byte_stride(axis);
  return rows;
}

FlatRows CheckedTensor::flat_rows() const {
  if (tensor_ == nullptr) return {};
  FlatRows rows{.data = pointer<std::byte>(), .dtype = tensor_->dtype, .sizes = {1}};
  if (is_empty(*tensor_)) return rows;
  rows.strides[0] = tensor_->shape[tensor_->rank - 1] * size_of(tensor_->dtype);
  for (int axis = tensor_->rank - 2; axis >= 0; --axis) {
    const auto size = static_cast<int32_t>(tensor_->shape[axis]);
    const int last = rows.axes - 1;
    if (size == 1) continue;
    if (byte_stride(axis) == rows.sizes[last] * rows.strides[last]) {
      rows.sizes[last] *= size;
      continue;
    }
    const int next = rows.sizes[last] == 1 ? last : rows.axes++;
    rows.sizes[next] = size;
    rows.strides[next] = byte_stride(axis);
  }
  return rows;
}

}  // namespace sparsemla::ops
