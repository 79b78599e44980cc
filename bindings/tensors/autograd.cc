#include "tensors/autograd.h"

#include <algorithm>

#include "interpreter.h"
#include "tensors/operands.h"

namespace sparsemla::python {
namespace {

template <class T>
T read_at(const void* object, size_t offset) {
  return *reinterpret_cast<const T*>(static_cast<const std::byte*>(object) + offset);
}

bool requires_grad(const Operand& operand) {
  const ElementType* type = operand.view.type;
  const bool integral = type != nullptr && (type->code == kDLInt || type->code == kDLUInt || type->code == kDLBool);
  if (integral || operand.role == Role::kNewResult) return false;
  static const nb::handle name = PyUnicode_InternFromString("requires_grad");
  return take_result(stop_at_exit(PyObject_GetAttr, operand.argument.value.ptr(), name.ptr())).is(Py_True);
}

}  // namespace

Autograd::Autograd(nb::handle description)
    : implementation_offset_(nb::cast<size_t>(description.attr("implementation_offset"))),
      keys_offset_(nb::cast<size_t>(description.attr("keys_offset"))),
      negative_key_(nb::cast<uint64_t>(description.attr("negative_key"))),
      zero_key_(nb::cast<uint64_t>(description.attr("zero_key"))),
      is_recording_(nb::getattr(description, "is_recording").release()),
      histories_(nb::getattr(description, "histories").release()),
      refuse_gradients_(nb::getattr(description, "refuse_gradients").release()),
      advance_versions_(nb::getattr(description, "advance_versions").release()) {}

void Autograd::read_flags(nb::handle tensor, View& view) const {
  const auto keys = read_at<uint64_t>(read_at<const void*>(tensor.ptr(), implementation_offset_), keys_offset_);
  view.lazy = (keys & (negative_key_ | zero_key_)) != 0;
  view.writable = (keys & zero_key_) == 0;
}

bool Autograd::follows(std::span<const Operand> operands) const {
  return is_recording_().is(Py_True) &&
         (PyDict_Size(histories_.ptr()) > 0 || std::ranges::any_of(operands, requires_grad));
}

void Autograd::refuse_gradients(const char* operation, std::span<const Operand> operands) const {
  nb::list inputs;
  nb::list updated;
  nb::list results;
  for (const Operand& operand : operands) {
    switch (operand.role) {
      case Role::kInput: inputs.append(operand.argument.value); break;
      case Role::kUpdated: updated.append(operand.argument.value); break;
      case Role::kGivenResult: results.append(operand.argument.value); break;
      case Role::kNewResult: results.append(operand.made); break;
      case Role::kWorkspace: break;
    }
  }
  call_python(refuse_gradients_, operation, inputs, updated, results);
}

void Autograd::advance_versions(std::span<const Operand> operands) const {
  const auto overwritten = [](const Operand& operand) { return operand.written() && operand.role != Role::kNewResult; };
  const Py_ssize_t count = std::ranges::count_if(operands, overwritten);
  if (count == 0) return;
  const nb::object tensors = take_result(PyTuple_New(count));
  Py_ssize_t next = 0;
  for (const Operand& operand : operands) {
    if (overwritten(operand)) PyTuple_SetItem(tensors.ptr(), next++, operand.argument.value.inc_ref().ptr());
  }
  advance_versions_(tensors);
}

}  // namespace sparsemla::python
