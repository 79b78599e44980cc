// Supplies one call's results and workspace from its framework's memory, by the quickest way that it offers.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <span>

#include "tensors/framework.h"

namespace sparsemla::python {

class Allocator {
 public:
  // `like` is a tensor on `device`.
  Allocator(const Framework& framework, nb::handle like, Device device);
  ~Allocator();
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

  nb::object empty(std::span<const int64_t> shape, DType dtype) const;

  // May be called once. The memory is free again for later work on `stream` once this is destroyed.
  void* scratch(size_t bytes, void* stream);

 private:
  const Framework& framework_;
  nb::handle like_;
  bool on_gpu_;
  const DirectAllocator* direct_;  // Null if there is none for the device.
  nb::object scratch_tensor_;
  nb::object scratch_address_;
};

}  // namespace sparsemla::python
