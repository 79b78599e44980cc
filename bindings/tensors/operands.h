// The tensors of one call. Until its arguments have passed their checks, a copy or a new result is only a placeholder:
// a Tensor with the right shape and type, whose address names its operand.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <memory_resource>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

#include "argument.h"
#include "fields.h"
#include "mask_steps.h"
#include "tensors/view.h"

namespace sparsemla::python {

enum class Role { kInput, kUpdated, kGivenResult, kNewResult, kWorkspace };

struct Operand {
  // Builds the view in its place, since it is large.
  template <class MakeView>
  Operand(const Argument& argument, Role role, const MakeView& make_view)
      : argument(argument), view(make_view()), role(role) {}

  bool written() const { return role != Role::kInput; }

  Argument argument;
  View view;
  Role role;
  size_t result_index = 0;
  const ElementType* copy_type = nullptr;  // Null if the call uses the tensor itself.
  bool saturate = false;                   // Whether the copy clamps to int32.
  bool is_also_result = false;             // Whether another operand writes these very elements, as it may.
  nb::object made;                         // The copy or the new result.
  void* address = nullptr;                 // Of `made`.
};

class Operands {
 public:
  Operands() { all_.reserve(kUsualCount); }

  std::span<Operand> all() { return all_; }
  Operand& last() { return all_.back(); }
  bool has_placeholders() const { return has_placeholders_; }

  template <class MakeView>
  Operand& add(const Argument& argument, Role role, const MakeView& make_view) {
    return all_.emplace_back(argument, role, make_view);
  }

  // For the last operand, with the shape of its view and no gaps.
  Tensor placeholder(DType dtype);

  // Raises ValueError if the call would use a tensor in place whose memory does not hold its values.
  void refuse_lazy() const;

  // Raises ValueError if the call writes a tensor that overlaps itself or another. The C++ API checks this too, but
  // sees the copies.
  void refuse_overlap() const;

  // Gives each placeholder in `value` the address of what was made for it. A mask is built anew from `steps`.
  void fill_in(Tensor& tensor, MaskSteps& /*steps*/) const { fill(tensor); }
  void fill_in(Mask& mask, MaskSteps& steps) const;

  template <class T>
  void fill_in(std::optional<T>& value, MaskSteps& steps) const {
    if (value.has_value()) fill_in(*value, steps);
  }

  template <class T>
  void fill_in(T& value, MaskSteps& steps) const {
    if constexpr (HasFields<T>) {
      std::apply([&](auto&... field) { (this->fill_in(field, steps), ...); }, fields(value));
    } else {
      static_assert(std::is_scalar_v<T>, "a field of this type could hide a tensor");
    }
  }

 private:
  static constexpr size_t kUsualCount = 16;

  bool fill(Tensor& tensor) const;  // Returns whether it was a placeholder.

  alignas(Operand) std::array<std::byte, kUsualCount * sizeof(Operand)> room_;
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size()};
  std::pmr::vector<Operand> all_{&memory_};
  bool has_placeholders_ = false;
};

}  // namespace sparsemla::python
