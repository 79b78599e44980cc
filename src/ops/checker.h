// The checks that every operation makes of its arguments.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>

#include "core/limits.h"
#include "ops/checked_tensor.h"
#include "ops/message.h"
#include "ops/overlap.h"
#include "sparsemla/execution.h"
#include "sparsemla/status.h"

namespace sparsemla::ops {

// A size that tensors must agree on. The first tensor that has the axis fixes it, within its bounds.
struct Axis {
  const char* unit = "";  // "rows" is counted, "width" is measured.
  int32_t most = INT32_MAX;
  int32_t least = 0;
  int32_t size = 0;
  bool known = false;
  Name source{};  // What fixed the size.

  static Axis rows() { return {"rows", kMaxRows}; }
  static Axis heads() { return {"heads", kMaxHeads, 1}; }
  static Axis columns() { return {"columns", kMaxColumns}; }
  static Axis fixed(const char* unit, int32_t size, const Name& source) {
    return {.unit = unit, .size = size, .known = true, .source = source};
  }
};

using Axes = std::initializer_list<std::reference_wrapper<Axis>>;

// Of workspaces, and of the tensors that kernels move 16 bytes at a time.
inline constexpr int kVectorAlignment = 16;

// A query that looks at shapes alone accepts null data pointers.
enum class Purpose { kRun, kShapesOnly };

// Keeps the first failure and ignores every later check, so that an operation reads as a plain list of demands.
// It refers to the tensors that it has checked, so they must outlive it.
class Checker {
 public:
  Checker(const char* operation, Purpose purpose) : operation_(operation), purpose_(purpose) {}

  bool ok() const { return status_.ok(); }
  const Status& status() const { return status_; }
  Device device() const { return device_; }

  // Fails with a message made of `pieces`, unless `condition` holds. Returns ok().
  template <class... Pieces>
  bool require(bool condition, const Pieces&... pieces) {
    if (!condition) fail(StatusCode::kInvalidArgument, pieces...);
    return ok();
  }

  template <class... Pieces>
  [[gnu::cold, gnu::noinline]] void fail(StatusCode code, const Pieces&... pieces) {
    if (ok()) status_ = {code, concatenate(operation_, ": ", pieces...)};
  }

  // Takes over a failure from elsewhere. Returns ok().
  bool adopt(const Status& status);

  // `value` if it is within [least, most], else `least`.
  int32_t parameter(const Name& name, int64_t value, int32_t least, int32_t most);

  // Addresses and strides are always multiples of the element size, and of `alignment` bytes.
  CheckedTensor input(const Name& name, const Tensor& tensor, DTypes dtypes, Axes axes, int alignment = 1);
  CheckedTensor output(const Name& name, const Tensor& tensor, DTypes dtypes, Axes axes, int alignment = 1);

  // An optional int32 vector.
  const int32_t* optional_ints(const Name& name, const Tensor& tensor, Axis& axis);

  // For tensors of any rank, whose leading axes together count `rows`. An output has the leading axes of `like`.
  CheckedTensor flat_input(const Name& name, const Tensor& tensor, DTypes dtypes, Axis& rows, Axis& columns);
  CheckedTensor flat_output(const Name& name, const Tensor& tensor, DTypes dtypes, const Tensor& like, int32_t columns);

  // A contiguous tensor of any shape with one entry for each of `rows`.
  CheckedTensor one_per_row(const Name& name, const Tensor& tensor, DTypes dtypes, const Axis& rows);

  // That the caller's workspace serves a kernel that needs `bytes`. Returns ok().
  bool workspace(const Execution& execution, size_t bytes);

  // Notes that the call writes a tensor that was checked as an input, if it is given. Outputs need no such note.
  void mark_written(const Tensor& tensor) { tensors_.mark_written(tensor); }

  // That nothing written, the workspace included, overlaps itself or any other tensor. Comes last. Returns ok().
  bool no_overlap(const Execution& execution);

 private:
  bool check_kind(const Name& name, const Tensor& tensor, DTypes dtypes);
  bool check_axis(const Name& name, int64_t size, Axis& axis);
  bool check_memory(const Name& name, const Tensor& tensor, int alignment);
  bool note(const Name& name, const Footprint& footprint, bool written);
  bool check_writable(const Name& name, const Tensor& tensor);

  const char* operation_;
  Purpose purpose_;
  Status status_;
  Device device_;
  Name device_source_;
  bool has_device_ = false;
  OverlapCheck tensors_;
};

}  // namespace sparsemla::ops
