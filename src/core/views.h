// Checked tensors as the back ends see them. The last axis is contiguous; null data means the argument was left out.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numbers.h"
#include "core/portable.h"

namespace sparsemla {

// [rows, n]. The stride counts elements.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;

  SPARSEMLA_PORTABLE T* row(int64_t index) const { return data + index * stride; }
};

// [outer, inner, n], such as tokens, heads and channels. The strides count elements.
template <class T>
struct Cube {
  T* data = nullptr;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;

  SPARSEMLA_PORTABLE T* row(int64_t outer, int64_t inner) const {
    return data + outer * outer_stride + inner * inner_stride;
  }
};

// Up to three leading axes over rows whose type is known at run time. The strides count bytes; unused ones are 0.
struct AnyRows {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t strides[3] = {};

  SPARSEMLA_PORTABLE std::byte* row(int64_t first, int64_t second = 0, int64_t third = 0) const {
    return data + first * strides[0] + second * strides[1] + third * strides[2];
  }
};

// The rows of a tensor of any rank, numbered in row-major order. Axes that one stride can walk are merged, which
// nearly always leaves one.
struct FlatRows {
  static constexpr int kMaxAxes = Tensor::kMaxRank - 1;

  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int32_t axes = 1;
  int32_t sizes[kMaxAxes] = {};    // Innermost first.
  int64_t strides[kMaxAxes] = {};  // In bytes.

  SPARSEMLA_PORTABLE std::byte* row(int32_t index) const {
    std::byte* address = data;
    int axis = 0;
    for (; axis + 1 < axes; ++axis) {
      address += (index % sizes[axis]) * strides[axis];
      index /= sizes[axis];
    }
    return address + index * strides[axis];
  }

  // The same in less code, for a kernel that finds the rows of many tensors. Null if the argument was left out.
  template <class T>
  SPARSEMLA_PORTABLE T* row_of(int32_t index) const {
    if (data == nullptr) return nullptr;
    int64_t offset = 0;
    auto left = static_cast<uint32_t>(index);
    SPARSEMLA_KEEP_LOOP
    for (int axis = 0; axis + 1 < axes; left /= sizes[axis++]) offset += left % sizes[axis] * strides[axis];
    return reinterpret_cast<T*>(data + offset + left * strides[axes - 1]);
  }
};

}  // namespace sparsemla
