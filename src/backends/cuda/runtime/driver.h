// The driver's functions are looked up at run time, so that the library loads without a driver.
#pragma once

#include <cuda_runtime_api.h>

namespace sparsemla::gpu {

// The function as CUDA 12.0 has it, or null.
template <class Pointer>
Pointer find_in_driver(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault, nullptr);
  return reinterpret_cast<Pointer>(function);
}

}  // namespace sparsemla::gpu
