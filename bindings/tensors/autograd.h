// What a call owes to PyTorch beyond its tensors' memory. The fields are those of its namesake in
// sparsemla._frameworks.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "tensors/view.h"

namespace sparsemla::python {

namespace nb = nanobind;

struct Operand;

class Autograd {
 public:
  explicit Autograd(nb::handle description);

  // Sets what DLPack leaves out of `view`.
  void read_flags(nb::handle tensor, View& view) const;

  // Whether autograd is recording, and a gradient could reach the operands.
  bool follows(std::span<const Operand> operands) const;

  // Makes backward raise if it reaches what the call writes.
  void refuse_gradients(const char* operation, std::span<const Operand> operands) const;

  // Lets autograd notice that a tensor that it saved has been overwritten.
  void advance_versions(std::span<const Operand> operands) const;

 private:
  size_t implementation_offset_;
  size_t keys_offset_;
  uint64_t negative_key_;
  uint64_t zero_key_;

  // Never released, since a Framework outlives the interpreter.
  nb::handle is_recording_;
  nb::handle histories_;
  nb::handle refuse_gradients_;
  nb::handle advance_versions_;
};

}  // namespace sparsemla::python
