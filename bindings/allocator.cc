#include "allocator.h"

#include <nanobind/stl/string_view.h>

namespace sparsemla::python {
namespace {

nb::object to_tuple(std::span<const int64_t> values) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(values)));
  if (!tuple) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(values); ++i) {
    PyTuple_SetItem(tuple.ptr(), i, nb::int_(values[i]).release().ptr());
  }
  return tuple;
}

}  // namespace

Allocator::Allocator(const Framework& framework, nb::handle like, Device device)
    : framework_(framework),
      like_(like),
      on_gpu_(device.kind == DeviceKind::kCuda),
      direct_(framework.direct_allocator()) {
  if (direct_ != nullptr && on_gpu_ && nb::cast<int>(direct_->current_gpu()) != device.index) direct_ = nullptr;
}

Allocator::~Allocator() {
  if (!scratch_address_) return;
  try {
    direct_->release_on_gpu(scratch_address_);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("sparsemla, while freeing a workspace");
  }
}

// Results do not come from DLPack's table: PyTorch would wrap them as foreign memory, which record_stream ignores.
nb::object Allocator::empty(std::span<const int64_t> shape, DType dtype) const {
  if (direct_ == nullptr) return framework_.module().attr("empty")(like_, to_tuple(shape), element_type(dtype).name);
  const nb::handle allocate = on_gpu_ ? direct_->on_current_gpu : direct_->on_cpu;
  return allocate(to_tuple(shape), to_tuple(packed_strides(shape)), direct_->dtypes[static_cast<size_t>(dtype)]);
}

void* Allocator::scratch(size_t bytes, void* stream) {
  if (direct_ != nullptr && on_gpu_) {
    scratch_address_ = direct_->reserve_on_gpu(bytes, reinterpret_cast<uintptr_t>(stream));
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(scratch_address_));
  }
  const auto size = static_cast<int64_t>(bytes);
  scratch_tensor_ = empty({&size, 1}, DType::kUInt8);
  return framework_.view(scratch_tensor_).tensor.data;
}

}  // namespace sparsemla::python
