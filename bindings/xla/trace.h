// A call on JAX arrays, which may have no memory yet. It collects the buffers of a custom call for XLA to run later.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <span>

#include "sparsemla/execution.h"
#include "tensors/framework.h"
#include "xla/encoding.h"

namespace sparsemla::python {

class Trace {
 public:
  Trace(const Framework& framework, Backend backend);

  // XLA places the call later. This is the GPU if it may end up there, so that its workspace can be sized.
  Device device() const { return device_; }

  View add_operand(nb::handle array);
  void update_last_operand();
  void* add_result(std::span<const int64_t> shape, DType dtype);

  // Returns the results, and then the updated operands.
  template <class Args>
  nb::object emit(const char* operation, Args& args, MaskSteps& steps, size_t workspace_bytes) {
    xla::Encoder encoder(steps);
    encoder.write(backend_);
    encoder.write(args);
    return emit_encoded(operation, encoder.words(), workspace_bytes);
  }

 private:
  bool on_gpu() const { return device_.kind == DeviceKind::kCuda; }
  nb::object emit_encoded(const char* operation, const std::vector<int64_t>& words, size_t workspace_bytes) const;

  const Framework& framework_;
  Backend backend_;
  Device device_;
  nb::list operands_;
  nb::list updated_;  // Places in operands_.
  nb::list results_;  // Pairs of a shape and a type's name.
};

}  // namespace sparsemla::python
