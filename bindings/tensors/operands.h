// The tensors of one call. Until its arguments have passed their checks, a copy or a new result is only a placeholder:
// a Tensor with the right shape and type, whose address names its operand.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <memory_resource>
#include <span>
#include <tuple>
#include <vector>

#include "argument.h"
#include "members.h"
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
  nb::object made;                         // The copy or the new result.
  void* address = nullptr;                 // Of `made`.
};

class Operands {
 public:
  Operands() { all_.reserve(kUsualCount); }

  std::span<Operand> all() { return all_; }
  Operand& last() { return all_.back(); }
  bool has_placeholders() const { return placeholders_ > 0; }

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

  // Gives each placeholder in `args` the address of what was made for it.
  template <class Args>
  void fill_in(Args& args) const {
    expect_all(fill(args));
  }

 private:
  static constexpr size_t kUsualCount = 16;

  // These return how many placeholders they found.
  int fill(Tensor& tensor) const;
  int fill(MaskSteps& steps) const;

  template <class T>
  int fill(T& value) const {
    if constexpr (HasMembers<T>) {
      return std::apply([this](auto&... member) { return (this->fill(member) + ...); }, members(value));
    } else {
      return 0;
    }
  }

  void expect_all(int found) const;

  alignas(Operand) std::array<std::byte, kUsualCount * sizeof(Operand)> room_;
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size()};
  std::pmr::vector<Operand> all_{&memory_};
  int placeholders_ = 0;
};

}  // namespace sparsemla::python
