// GPU memory for sparsemla._device, which lets the command line use a GPU without a framework.
// All of it lives on device 0 and is used on the default stream.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <new>
#include <stdexcept>
#include <vector>

#include "argument.h"
#include "definitions.h"
#include "interpreter.h"
#include "tensors/view.h"

#ifdef SPARSEMLA_WITH_CUDA
#include <cuda_runtime_api.h>

#include "backends/cuda/runtime/device.h"
#endif

namespace sparsemla::python {
namespace {

#ifdef SPARSEMLA_WITH_CUDA

template <class Action>
void on_gpu(const char* doing, Action action) {
  const WithoutGil unlocked;
  if (const Status status = gpu::check_device(0); !status.ok()) throw std::runtime_error(status.message());
  const gpu::DeviceScope scope(0);
  const cudaError_t error = action();
  if (error != cudaSuccess) cudaGetLastError();  // Or the next launch would report it.
  if (error == cudaErrorMemoryAllocation) throw std::bad_alloc();
  raise_if_failed(gpu::cuda_status(error, doing));
}

void* allocate(size_t bytes) {
  void* data = nullptr;
  on_gpu("allocating GPU memory", [&] { return cudaMalloc(&data, bytes); });
  return data;
}

void release(void* data) { cudaFree(data); }

void copy_bytes(void* destination, const void* source, size_t bytes) {
  on_gpu("copying memory", [&] { return cudaMemcpy(destination, source, bytes, cudaMemcpyDefault); });
}

void synchronize() { on_gpu("waiting for the GPU", cudaDeviceSynchronize); }

#else

[[noreturn]] void raise_without_cuda() { throw std::runtime_error("sparsemla was built without CUDA"); }

void* allocate(size_t /*bytes*/) { raise_without_cuda(); }
void release(void* /*data*/) {}
void copy_bytes(void* /*destination*/, const void* /*source*/, size_t /*bytes*/) { raise_without_cuda(); }
void synchronize() { raise_without_cuda(); }

#endif

class DeviceMemory {
 public:
  explicit DeviceMemory(size_t bytes) : data_(allocate(bytes)) {}
  ~DeviceMemory() { release(data_); }
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data_); }
  void upload(uintptr_t source, size_t bytes) { copy_bytes(data_, reinterpret_cast<void*>(source), bytes); }
  void download(uintptr_t destination, size_t bytes) { copy_bytes(reinterpret_cast<void*>(destination), data_, bytes); }

  // An object with the DLPack protocol, which keeps `owner` alive.
  nb::ndarray<nb::array_api> as_dlpack(const std::vector<size_t>& shape, std::string_view dtype, nb::handle owner) {
    const ElementType* type = find_element_type(dtype);
    if (type == nullptr) throw nb::buffer_error("the element type cannot be exported");
    const nb::dlpack::dtype exported{static_cast<uint8_t>(type->code), static_cast<uint8_t>(type->bytes * 8), 1};
    return {data_, shape.size(), shape.data(), owner, nullptr, exported, nb::device::cuda::value, 0};
  }

 private:
  void* data_;
};

}  // namespace

void define_device_memory(nb::module_& module) {
  nb::class_<DeviceMemory>(module, "DeviceMemory")
      .def(nb::init<size_t>())
      .def_prop_ro("address", &DeviceMemory::address)
      .def("upload", &DeviceMemory::upload)
      .def("download", &DeviceMemory::download)
      .def("as_dlpack", &DeviceMemory::as_dlpack);
  module.def("synchronize", synchronize);
}

}  // namespace sparsemla::python
