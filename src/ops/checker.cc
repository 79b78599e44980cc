#include "ops/checker.h"

#include <algorithm>
#include <string>

namespace sparsemla::ops {
namespace {

// The elements in the first `axes` axes, or INT64_MAX if there are more than that.
int64_t count_elements(const Tensor& tensor, int axes) {
  int64_t count = 1;
  for (int axis = 0; axis < axes; ++axis) {
    if (__builtin_mul_overflow(count, tensor.shape[axis], &count)) count = INT64_MAX;
  }
  return count;
}

bool is_contiguous(const Tensor& tensor) {
  if (is_empty(tensor)) return true;
  int64_t expected = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

std::string list_units(Axes axes) {
  std::string units;
  for (const Axis& axis : axes) units += concatenate(units.empty() ? "" : ", ", axis.unit);
  return units;
}

}  // namespace

bool Checker::adopt(const Status& status) {
  if (!status.ok()) fail(status.code(), status.message());
  return ok();
}

int32_t Checker::parameter(const Name& name, int64_t value, int32_t least, int32_t most) {
  require(value >= least, name, " is ", value, ", but must be at least ", least);
  require(value <= most, name, " is ", value, ", but the limit is ", most);
  return ok() ? static_cast<int32_t>(value) : least;
}

CheckedTensor Checker::input(const Name& name, const Tensor& tensor, DTypes dtypes, Axes axes, int alignment) {
  if (!check_kind(name, tensor, dtypes)) return {};
  if (tensor.rank != static_cast<int>(axes.size())) {
    require(false, name, " has shape ", ShapeOf{tensor}, ", but must have shape [", list_units(axes), "]");
    return {};
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (!check_axis(name, tensor.shape[axis], axes.begin()[axis])) return {};
  }
  return check_memory(name, tensor, alignment) ? CheckedTensor(tensor) : CheckedTensor();
}

CheckedTensor Checker::output(const Name& name, const Tensor& tensor, DTypes dtypes, Axes axes, int alignment) {
  const CheckedTensor checked = input(name, tensor, dtypes, axes, alignment);
  return ok() && check_writable(name, tensor) ? checked : CheckedTensor();
}

const int32_t* Checker::optional_ints(const Name& name, const Tensor& tensor, Axis& axis) {
  return tensor.given() ? input(name, tensor, DType::kInt32, {axis}).pointer<const int32_t>() : nullptr;
}

CheckedTensor Checker::flat_input(const Name& name, const Tensor& tensor, DTypes dtypes, Axis& rows, Axis& columns) {
  const bool passed = check_kind(name, tensor, dtypes) &&
                      require(tensor.rank > 0, name, " has shape [], but must have at least one axis") &&
                      check_axis(name, count_elements(tensor, tensor.rank - 1), rows) &&
                      check_axis(name, tensor.shape[tensor.rank - 1], columns) && check_memory(name, tensor, 1);
  return passed ? CheckedTensor(tensor) : CheckedTensor();
}

CheckedTensor Checker::flat_output(const Name& name, const Tensor& tensor, DTypes dtypes, const Tensor& like,
                                   int32_t columns) {
  if (!check_kind(name, tensor, dtypes)) return {};
  Tensor expected = like;
  expected.shape[like.rank - 1] = columns;
  const bool same_shape = tensor.rank == like.rank &&
                          std::equal(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, expected.shape.begin());
  const bool passed =
      require(same_shape, name, " has shape ", ShapeOf{tensor}, ", but the result has shape ", ShapeOf{expected}) &&
      check_memory(name, tensor, 1) && check_writable(name, tensor);
  return passed ? CheckedTensor(tensor) : CheckedTensor();
}

CheckedTensor Checker::one_per_row(const Name& name, const Tensor& tensor, DTypes dtypes, const Axis& rows) {
  const bool passed =
      check_kind(name, tensor, dtypes) &&
      require(count_elements(tensor, tensor.rank) == rows.size, name, " has shape ", ShapeOf{tensor},
              ", but needs one entry a row, and ", rows.source, " has ", Quantity{rows.unit, rows.size}) &&
      require(is_contiguous(tensor), name, " must be contiguous") && check_memory(name, tensor, 1);
  return passed ? CheckedTensor(tensor) : CheckedTensor();
}

bool Checker::workspace(const Execution& execution, size_t bytes) {
  if (bytes == 0) return ok();
  const size_t given = execution.workspace != nullptr ? execution.workspace_bytes : 0;
  require(given >= bytes, "workspace has ", given, " bytes, but this call needs ", bytes);
  return require(reinterpret_cast<uintptr_t>(execution.workspace) % kVectorAlignment == 0,
                 "workspace must be aligned to ", kVectorAlignment, " bytes");
}

bool Checker::no_overlap(const Execution& execution) {
  const auto bytes = static_cast<int64_t>(execution.workspace != nullptr ? execution.workspace_bytes : 0);
  if (!note("workspace", {.data = execution.workspace, .element_bytes = bytes}, /*written=*/true)) return false;
  if (const auto complaint = tensors_.complaint()) require(false, *complaint);
  return ok();
}

bool Checker::note(const Name& name, const Footprint& footprint, bool written) {
  return require(tensors_.add(name, footprint, written), name, " is past the limit of ", OverlapCheck::kCapacity,
                 " tensors in a call");
}

// All that does not depend on what the axes mean.
bool Checker::check_kind(const Name& name, const Tensor& tensor, DTypes dtypes) {
  require(tensor.given(), name, " is required");
  if (!require(tensor.rank <= Tensor::kMaxRank, name, " has ", tensor.rank, " axes, but the limit is ",
               Tensor::kMaxRank)) {
    return false;
  }
  if (!dtypes.contains(tensor.dtype)) {
    fail(StatusCode::kInvalidType, name, " has type ", tensor.dtype, ", but must be ", dtypes);
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    require(tensor.shape[axis] >= 0, name, " has shape ", ShapeOf{tensor}, ", but no size may be negative");
  }
  if (!has_device_) {
    has_device_ = true;
    device_ = tensor.device;
    device_source_ = name;
  }
  return require(tensor.device == device_, name, " is on ", tensor.device, ", but ", device_source_, " is on ",
                 device_);
}

bool Checker::check_axis(const Name& name, int64_t size, Axis& axis) {
  const Quantity found{axis.unit, size};
  if (axis.known) {
    return require(size == axis.size, name, " has ", found, ", but ", axis.source, " has ",
                   Quantity{axis.unit, axis.size});
  }
  require(size >= axis.least, name, " has ", found, ", but needs at least ", axis.least);
  if (!require(size <= axis.most, name, " has ", found, ", but the limit is ", axis.most)) return false;
  axis = Axis::fixed(axis.unit, static_cast<int32_t>(size), name);
  return true;
}

bool Checker::check_memory(const Name& name, const Tensor& tensor, int alignment) {
  if (is_empty(tensor)) return ok();
  const int element_bytes = size_of(tensor.dtype);
  alignment = std::max(alignment, element_bytes);
  require(tensor.data != nullptr || purpose_ == Purpose::kShapesOnly, name, " has a null data pointer");
  const auto excess = reinterpret_cast<uintptr_t>(tensor.data) & (alignment - 1U);
  require(excess == 0, name, " must be aligned to ", alignment, " bytes, but its address is ", excess, " past that");
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t stride = tensor.strides[axis];
    if (tensor.shape[axis] == 1) continue;
    if (axis == tensor.rank - 1) {
      require(stride == 1, name, " has stride ", stride, " on its last axis, which must be contiguous");
    } else {
      require(((static_cast<uint64_t>(stride) * element_bytes) & (alignment - 1U)) == 0, name, " has a stride of ",
              stride, " elements on axis ", axis, ", but its rows must be aligned to ", alignment, " bytes");
    }
  }
  return note(name, Footprint::of(tensor), /*written=*/false);
}

bool Checker::check_writable(const Name& name, const Tensor& tensor) {
  if (is_empty(tensor)) return ok();
  for (int axis = 0; axis < tensor.rank; ++axis) {
    require(tensor.shape[axis] == 1 || tensor.strides[axis] != 0, name, " has stride 0 on axis ", axis,
            ", but the elements of an output must not share memory");
  }
  mark_written(tensor);
  return ok();
}

}  // namespace sparsemla::ops
