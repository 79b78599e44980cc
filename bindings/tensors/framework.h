// Reads and converts the tensors of one Python type. DLPack's C exchange table does what it can, and a
// module of sparsemla._frameworks does the rest.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <array>
#include <exception>
#include <optional>

#include "tensors/autograd.h"
#include "tensors/view.h"

namespace sparsemla::python {

namespace nb = nanobind;

// The functions of its namesake in sparsemla._frameworks.
struct DirectAllocator {
  nb::handle on_cpu;
  nb::handle on_current_gpu;
  nb::handle current_gpu;
  nb::handle reserve_on_gpu;
  nb::handle release_on_gpu;
  std::array<nb::handle, static_cast<size_t>(DType::kInt64) + 1> dtypes;
};

class Framework {
 public:
  // `finder` maps a type to its module in sparsemla._frameworks, or to None.
  static void set_finder(nb::handle finder);

  // Null if `object` is no tensor of a supported framework.
  static const Framework* of(nb::handle object);

  bool same_as(const Framework& other) const { return module_.is(other.module_); }
  const char* kind() const;
  nb::handle module() const { return module_; }
  const DirectAllocator* direct_allocator() const { return direct_.on_cpu ? &direct_ : nullptr; }
  const Autograd* autograd() const { return autograd_ ? &*autograd_ : nullptr; }
  bool is_traced() const { return traced_; }

  // Whether the type redefines its framework's operators, so that a call must go through `dispatch`. No type does
  // during a dispatch, which ends in the extension again.
  bool intercepts() const;
  nb::object dispatch(const char* operation, const nb::tuple& arguments) const;

  View view(nb::handle tensor) const;
  View outline(nb::handle tensor) const;  // Only the type and the shape of a tensor that is traced.
  void* current_stream(Device device) const;

  // New tensors are contiguous, and on the device of their source.
  nb::object empty(nb::handle like, const nb::object& shape, DType dtype) const;
  nb::object random_seed(nb::handle like) const;  // An integer or a tensor.
  nb::object copy(nb::handle tensor, const ElementType& type) const;
  nb::object saturate_to_int32(nb::handle tensor) const;
  void assign(nb::handle destination, nb::handle source) const;

 private:
  Framework(nb::handle tensor, nb::handle module);

  template <class... Arguments>
  nb::object call(const char* function, Arguments&&... arguments) const;

  void find_direct_allocator();
  View view_from_table(nb::handle tensor) const;

  // Never released, since a Framework outlives the interpreter.
  nb::handle type_;
  nb::handle module_;
  bool traced_;
  const DLPackExchangeAPI* table_;
  bool intercepts_;
  DirectAllocator direct_;
  std::optional<Autograd> autograd_;
};

// Ends a call whose arguments must go to `framework.dispatch` instead.
struct Intercepted : std::exception {
  explicit Intercepted(const Framework* framework) : framework(framework) {}

  const Framework* framework;
};

}  // namespace sparsemla::python
