// A Python tensor as the bindings see it, before it is known to suit the C++ API.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ops/overlap.h"
#include "sparsemla/tensor.h"

namespace sparsemla::python {

struct ElementType {
  std::string_view name;  // As NumPy and PyTorch spell it.
  DLDataTypeCode code;
  int bytes;
  std::optional<DType> dtype;  // Empty if the C++ API lacks the type.
};

// Null for a type that no operation takes, even after a conversion.
const ElementType* find_element_type(std::string_view name);
const ElementType* find_element_type(DLDataType type);
const ElementType& element_type(DType dtype);

// The strides of a row-major tensor without gaps.
std::vector<int64_t> packed_strides(std::span<const int64_t> shape);

struct View {
  Tensor tensor;  // Its dtype means nothing unless `has_dtype()`.
  const ElementType* type = nullptr;
  int element_bytes = 0;
  bool writable = true;
  bool on_known_device = true;
  bool strides_known = true;  // False if a Tensor cannot express them.
  bool lazy = false;          // True if the values are not those in memory: PyTorch's negated views and zero tensors.

  // The layout as it was given, if `tensor` has folded axes or strides that split an element. Otherwise empty.
  std::vector<int64_t> given_shape;
  std::vector<int64_t> given_byte_strides;

  // Folds axes beyond Tensor::kMaxRank into the first, and replaces strides that no address depends on.
  void set_layout(std::span<const int64_t> shape, std::span<const int64_t> strides);

  // A tensor of this shape at `address`, without gaps.
  Tensor packed(void* address, DType dtype) const;

  ops::Footprint footprint() const;
  std::span<const int64_t> shape() const;  // With no axis folded.
  bool is(std::string_view type_name) const { return type != nullptr && type->name == type_name; }
  bool has_dtype() const { return type != nullptr && type->dtype.has_value(); }
  int64_t elements() const;
  bool contiguous() const;
  bool repeats_elements() const;

  // Whether each row is contiguous and starts at a multiple of `alignment` bytes and of the element's size.
  bool rows_aligned(int alignment) const;
};

}  // namespace sparsemla::python
