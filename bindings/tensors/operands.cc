#include "tensors/operands.h"

#include <cstdint>
#include <string>

#include "ops/overlap.h"

namespace sparsemla::python {
namespace {

// Placeholders lie in the kernel's half of the address space, where no tensor can be, and pass every alignment check.
constexpr uintptr_t kFirstPlaceholder = uintptr_t{1} << 63;
constexpr uintptr_t kPlaceholderStep = 256;

}  // namespace

Tensor Operands::placeholder(DType dtype) {
  has_placeholders_ = true;
  return last().view.packed(reinterpret_cast<void*>(kFirstPlaceholder + (all_.size() - 1) * kPlaceholderStep), dtype);
}

void Operands::refuse_lazy() const {
  for (const Operand& operand : all_) {
    if (!operand.view.lazy || operand.copy_type != nullptr) continue;
    operand.argument.raise_value_error("is a negated view or a zero tensor, but is used in place: pass its clone()");
  }
}

void Operands::refuse_overlap() const {
  ops::OverlapCheck check;
  for (const Operand& operand : all_) {
    if (operand.role == Role::kNewResult || operand.is_also_result || operand.view.tensor.data == nullptr) continue;
    const Argument& argument = operand.argument;
    const ops::Name name = argument.owner != nullptr ? ops::Name(argument.owner, ".", argument.name) : argument.name;
    check.add(name, operand.view.footprint(), operand.written());  // The C++ API refuses a call with too many.
  }
  if (const auto complaint = check.complaint()) {
    throw nb::value_error((std::string(all_.front().argument.operation) + ": " + *complaint).c_str());
  }
}

bool Operands::fill(Tensor& tensor) const {
  const uintptr_t index = (reinterpret_cast<uintptr_t>(tensor.data) - kFirstPlaceholder) / kPlaceholderStep;
  if (index >= all_.size()) return false;
  tensor.data = all_[index].address;
  return true;
}

void Operands::fill_in(Mask& mask, MaskSteps& steps) const {
  bool changed = false;
  for (MaskStep& step : steps) changed |= fill(step.tensor);
  if (changed) mask = build_mask(steps);
}

}  // namespace sparsemla::python
