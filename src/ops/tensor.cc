#include "sparsemla/tensor.h"

namespace sparsemla {

Tensor Tensor::contiguous(const void* data, DType dtype, std::initializer_list<int64_t> shape, Device device) {
  Tensor tensor{
      .data = const_cast<void*>(data), .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  if (tensor.rank > kMaxRank) return tensor;  // The call that takes it reports the rank.
  uint64_t stride = 1;                        // Unsigned, so that an absurd shape wraps and is reported later too.
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape.begin()[axis];
    tensor.strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(tensor.shape[axis]);
  }
  return tensor;
}

}  // namespace sparsemla
