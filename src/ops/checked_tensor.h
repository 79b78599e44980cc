#pragma once

#include <cstddef>
#include <cstdint>

#include "core/views.h"
#include "sparsemla/tensor.h"

namespace sparsemla::ops {

// Turns a tensor that passed its checks into the views that back ends take.
// One that was left out or failed gives null views.
class CheckedTensor {
 public:
  CheckedTensor() = default;
  explicit CheckedTensor(const Tensor& tensor) : tensor_(&tensor) {}

  // Never null for a tensor that was given, even an empty one, since null means "left out" to a back end.
  template <class T>
  T* pointer() const {
    return static_cast<T*>(address());
  }

  template <class T>
  Matrix<T> matrix() const {
    return {pointer<T>(), stride(0)};
  }

  template <class T>
  Cube<T> cube() const {
    return {pointer<T>(), stride(0), stride(1)};
  }

  AnyRows any_rows() const;
  FlatRows flat_rows() const;

  // An axis of one element may come with any stride. It gets that of a contiguous tensor, which is always aligned.
  int64_t stride(int axis) const;
  int64_t byte_stride(int axis) const;

 private:
  void* address() const;

  const Tensor* tensor_ = nullptr;
};

// For a tensor of at most kMaxRank axes.
bool is_empty(const Tensor& tensor);

}  // namespace sparsemla::ops
