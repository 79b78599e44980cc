#include "xla/trace.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "interpreter.h"

namespace sparsemla::python {

Trace::Trace(const Framework& framework, Backend backend) : framework_(framework), backend_(backend) {
  if (backend == Backend::kReference || backend == Backend::kCpu) return;
  const nb::object index = call_python(nb::getattr(framework.module(), "first_gpu"));
  if (index.is_none()) return;
  const Device gpu{DeviceKind::kCuda, nb::cast<int>(index)};
  if (backend != Backend::kAuto || check_backend(backend, gpu).ok()) device_ = gpu;
}

View Trace::add_operand(nb::handle array) {
  View view = framework_.outline(array);
  view.tensor.data = xla::stand_in(xla::Role::kOperand, operands_.size());
  view.tensor.device = device_;
  operands_.append(array);
  return view;
}

void Trace::update_last_operand() { updated_.append(operands_.size() - 1); }

void* Trace::add_result(std::span<const int64_t> shape, DType dtype) {
  results_.append(nb::make_tuple(std::vector(shape.begin(), shape.end()), element_type(dtype).name));
  return xla::stand_in(xla::Role::kResult, results_.size() - 1);
}

nb::object Trace::emit_encoded(const char* operation, const std::vector<int64_t>& words, size_t workspace_bytes) const {
  const nb::object custom_call = framework_.module().attr("custom_call");
  return call_python(custom_call, operation, words, operands_, results_, updated_, on_gpu() ? workspace_bytes : 0);
}

}  // namespace sparsemla::python
