#include "tensors/allocator.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "interpreter.h"

#ifdef SPARSEMLA_WITH_CUDA
#include "backends/cuda/runtime/device.h"
#endif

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

// The shape, strides and type that a direct allocator takes. Recent ones are kept, as a model repeats its few shapes.
nb::object allocation_arguments(std::span<const int64_t> shape, nb::handle dtype) {
  struct Entry {
    std::vector<int64_t> shape;
    nb::handle dtype;
    nb::handle arguments;  // Owned, but not released at exit, when the interpreter is gone.
  };
  static std::array<Entry, 64> recent;  // Guarded by the GIL.

  auto hash = reinterpret_cast<uintptr_t>(dtype.ptr());
  for (const int64_t size : shape) hash = (hash + size) * 0x9E3779B97F4A7C15;
  Entry& entry = recent[(hash >> 32) % recent.size()];
  if (!entry.dtype.is(dtype) || !std::ranges::equal(entry.shape, shape)) {
    nb::tuple arguments = nb::make_tuple(to_tuple(shape), to_tuple(packed_strides(shape)), dtype);
    entry.shape.assign(shape.begin(), shape.end());
    entry.dtype = dtype;
    std::exchange(entry.arguments, arguments.release()).dec_ref();
  }
  return nb::borrow(entry.arguments);
}

// Asking takes as long as viewing two tensors, and one GPU is always current.
bool is_current(const DirectAllocator& allocator, int gpu) {
#ifdef SPARSEMLA_WITH_CUDA
  static const bool only_one = gpu::check_device(0).ok() && !gpu::check_device(1).ok();
  if (only_one) return true;
#endif
  return nb::cast<int>(allocator.current_gpu()) == gpu;
}

}  // namespace

Allocator::Allocator(const Framework& framework, nb::handle like, Device device)
    : framework_(framework),
      like_(like),
      on_gpu_(device.kind == DeviceKind::kCuda),
      direct_(framework.direct_allocator()) {
  if (direct_ != nullptr && on_gpu_ && !is_current(*direct_, device.index)) direct_ = nullptr;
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
  if (direct_ == nullptr) return framework_.empty(like_, to_tuple(shape), dtype);
  const nb::handle allocate = on_gpu_ ? direct_->on_current_gpu : direct_->on_cpu;
  const nb::object arguments = allocation_arguments(shape, direct_->dtypes[static_cast<size_t>(dtype)]);
  return take_result(stop_at_exit(PyObject_CallObject, allocate.ptr(), arguments.ptr()));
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
