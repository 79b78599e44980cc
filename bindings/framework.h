// Reads, allocates and converts the tensors of one Python type. DLPack's C exchange table does what it can, and a
// module of sparsemla._frameworks does the rest.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <memory>
#include <span>

#include "dlpack.h"
#include "view.h"

namespace sparsemla::python {

namespace nb = nanobind;

// Memory from a framework's allocator, which is free again for later work on the stream once this is destroyed.
struct Scratch {
  struct Release {
    void operator()(dlpack::ManagedTensor* tensor) const {
      if (tensor->release != nullptr) tensor->release(tensor);
    }
  };

  void* data = nullptr;
  std::unique_ptr<dlpack::ManagedTensor, Release> managed;
  nb::object tensor;
};

class Framework {
 public:
  // `finder` maps a type to its module in sparsemla._frameworks, or to None.
  static void set_finder(nb::handle finder);

  // Null if `object` is no tensor of a supported framework.
  static const Framework* of(nb::handle object);

  bool same_as(const Framework& other) const { return module_.is(other.module_); }
  const char* kind() const;

  View view(nb::handle tensor) const;
  void* current_stream(Device device) const;

  // New tensors are contiguous, and on the device of `like`.
  nb::object empty(nb::handle like, std::span<const int64_t> shape, DType dtype) const;
  Scratch scratch(nb::handle like, Device device, size_t bytes) const;
  nb::object random_seed(nb::handle like) const;
  nb::object copy(nb::handle tensor, const ElementType& type) const;
  nb::object saturate_to_int32(nb::handle tensor) const;
  void assign(nb::handle destination, nb::handle source) const;

 private:
  Framework(nb::handle type, nb::handle module);

  View view_from_table(nb::handle tensor) const;
  View view_from_module(nb::handle tensor) const;

  // Never released, since a Framework outlives the interpreter.
  nb::handle type_;
  nb::handle module_;
  const dlpack::ExchangeTable* table_;
};

}  // namespace sparsemla::python
