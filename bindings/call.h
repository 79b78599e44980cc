// One call of an operation from Python: turns its tensors into views that the C++ API accepts, keeps them alive,
// supplies outputs and the workspace, and runs it. Nothing is allocated or copied until `run` has checked the
// arguments. On JAX arrays it is checked alike, but then traced.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "argument.h"
#include "backends/interruption.h"
#include "interpreter.h"
#include "mask_steps.h"
#include "ops/backends.h"
#include "sparsemla/sparsemla.h"
#include "tensors/allocator.h"
#include "tensors/framework.h"
#include "tensors/operands.h"
#include "workspace_sizes.h"
#include "xla/trace.h"

namespace sparsemla::python {

using Shape = std::span<const int64_t>;

// What the C++ API asks of a tensor.
struct Needs {
  const char* types;  // In words, for a tensor whose type the C++ API cannot even name.
  int alignment = 1;  // Of each row, in bytes.
  bool contiguous = false;
};

inline constexpr Needs kFloat32{"float32"};
inline constexpr Needs kAnyFloat{"float32, bfloat16 or float16"};
inline constexpr Needs kInt32{"int32"};
inline constexpr int kVectorBytes = 16;
inline constexpr Needs kAlignedFloats{kAnyFloat.types, kVectorBytes};

class Call {
 public:
  // With Ellipsis for `workspace`, nothing runs: the call ends in WorkspaceMeasured(bytes, back end).
  Call(const char* operation, nb::handle backend, nb::handle workspace);

  Argument arg(nb::handle value, const char* name) const { return {value, operation_, name}; }
  Argument member(const Argument& owner, nb::object value, const char* name);
  bool only_measures() const { return workspace_.is(Py_Ellipsis); }
  void forbid_tracing() { may_trace_ = false; }  // For a call that needs its tensors' values at once.

  // The first tensor viewed decides the framework and the device.
  View view(const Argument& argument) { return add(argument, Role::kInput); }
  View view_to_write(const Argument& argument) { return add(argument, Role::kUpdated); }

  // Inputs are copied or converted if they must be. The optional forms take None.
  Tensor input(const Argument& argument, const Needs& needs);
  Tensor optional_input(const Argument& argument, const Needs& needs);
  Tensor indices(const Argument& argument, bool contiguous = false);
  Tensor optional_indices(const Argument& argument, bool contiguous = false);
  Tensor optional_wide_indices(const Argument& argument);  // Leaves int64 as it is.
  Tensor contiguous_as(const View& view, DType dtype);     // For the tensor that was viewed last.
  Seed random_seed();                                      // Asks `run` to draw `args.seed`.

  // A tensor that the call writes. If the C++ API cannot do so directly, a copy stands in and is written back.
  Tensor updated(const Argument& argument, const Needs& needs) { return written(argument, needs, Role::kUpdated); }

  // Takes `out=` for an operation with `count` results, which `output` then yields in order. With `spare`,
  // one more entry that is None may follow.
  void expect_outputs(nb::handle out, int count, bool spare = false);
  Tensor output(const char* name, Shape shape, DType dtype, const Needs& needs);
  Tensor output(const char* name, std::initializer_list<int64_t> shape, DType dtype, const Needs& needs) {
    return output(name, Shape(shape), dtype, needs);
  }

  // Lets the last output be the very elements of the first input.
  void allow_in_place();

  // Has `run` return `wrap(tuple of results)`.
  void wrap_results(nb::object (*wrap)(const nb::tuple&)) { wrap_ = wrap; }

  MaskSteps& mask_steps() { return mask_steps_; }

  // Returns None, the one result or a tuple of them. A traced call with no result returns a list of what it updates.
  template <class Args>
  nb::object run(Status (*operation)(const Args&, const Execution&), Args& args) {
    if (only_measures()) {
      ops::DryRun found;
      raise_if_failed(ops::dry_run(operation, args, backend_, found));
      raise_measured(found);
    }
    const size_t bytes = check(operation, args);
    if (!trace_) check_memory();
    if (operands_.has_placeholders()) {
      make_tensors();
      operands_.fill_in(args, mask_steps_);
    }
    if (trace_) return finish_traced(trace_->emit(operation_, args, mask_steps_, bytes));
    if constexpr (requires { args.seed; }) {
      if (draws_seed_) args.seed = draw_seed();
    }

    const Execution execution = prepare(bytes);
    // Half an update in place cannot be made good by calling again. `append` is the exception: it reads no entry.
    const auto check_signals = [this] {
      if (std::is_same_v<Args, AppendArgs> || !updates_in_place()) handle_signals();
    };
    Status status;
    try {
      const WithoutGil unlocked;
      const InterruptScope interruptible(&check_signals);
      status = operation(args, execution);
    } catch (const nb::python_error&) {
      advance_versions();
      throw;
    }
    raise_if_failed(status);
    return finish();
  }

 private:
  // Checks shapes, types and limits ahead of the call, if anything is to be allocated. Returns the workspace's size.
  template <class Args>
  size_t check(Status (*operation)(const Args&, const Execution&), Args& args) {
    size_t bytes = 0;
    constexpr bool kHasWorkspace = requires { workspace_size(args, backend_, bytes); };
    const auto measure = [&] {
      if constexpr (kHasWorkspace) {
        return workspace_size(args, backend_, bytes);
      } else {
        // A back end for the other kind of device is refused once all arguments have passed.
        const bool on_gpu = device_.kind == DeviceKind::kCuda;
        const Status status = operation(args, {.backend = on_gpu ? Backend::kReference : Backend::kSm80});
        return status.code() == StatusCode::kUnsupported ? check_own_backend() : status;
      }
    };
    if (trace_) {
      raise_if_failed(measure());
    } else if (operands_.has_placeholders() || draws_seed_ || (kHasWorkspace && workspace_.is_none())) {
      raise_if_failed(recall_workspace_size(args, mask_steps_, backend_, bytes, measure));
    }
    return bytes;
  }

  [[noreturn]] static void raise_measured(const ops::DryRun& found);
  Status check_own_backend() const;
  void adopt(const Framework& framework, const Argument& first);
  const View& add(const Argument& argument, Role role);
  View view_memory(const Argument& argument, const Framework& framework, bool is_first);
  Tensor as_int32(const Argument& argument, const View& view, bool contiguous);
  Tensor plan_copy(const ElementType& type);
  Tensor written(const Argument& argument, const Needs& needs, Role role);
  void check_memory();
  void add_workspace();
  Allocator& allocator();
  View view_made(nb::handle tensor);
  void make_tensors();
  Seed draw_seed();
  Execution prepare(size_t workspace_bytes);
  bool updates_in_place();
  void advance_versions();
  nb::object finish();
  nb::object finish_traced(nb::object arrays);

  const char* operation_;
  Backend backend_;
  nb::handle workspace_;

  const Framework* framework_ = nullptr;
  Argument first_{};
  Device device_;
  bool may_trace_ = true;
  bool has_copies_ = false;
  bool draws_seed_ = false;
  bool followed_by_autograd_ = false;
  std::optional<Trace> trace_;
  std::optional<Allocator> allocator_;

  std::vector<nb::object> alive_;  // Another thread may rebind a member of a Batch while the GIL is released.
  Operands operands_;
  std::vector<nb::object> results_;  // None until allocated.
  size_t next_result_ = 0;
  nb::object (*wrap_)(const nb::tuple&) = nullptr;
  MaskSteps mask_steps_;
};

// An exception carries the answer past the Python wrappers, so that they need no branch for it.
void define_workspace_measured(nb::module_& module);

// Raises TypeError for a tensor of the wrong element type.
[[noreturn]] void raise_wrong_dtype(const Argument& argument, const char* expected);

}  // namespace sparsemla::python

// An Argument named after the parameter that holds it. Needs a Call named `call`.
#define ARG(parameter) call.arg(parameter, #parameter)
