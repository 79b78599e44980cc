#pragma once

#include <cstddef>
#include <string_view>

#include "sparsemla/status.h"
#include "sparsemla/tensor.h"

namespace sparsemla {

enum class Backend { kAuto, kReference, kCpu, kSm80, kSm90 };

// Where and how one call runs. The device is that of its tensors.
struct Execution {
  Backend backend = Backend::kAuto;
  void* stream = nullptr;     // A cudaStream_t; CPU back ends ignore it.
  void* workspace = nullptr;  // On the tensors' device, 16-byte aligned. It may hold anything.
  size_t workspace_bytes = 0;
};

std::string_view backend_name(Backend backend);

// Success if `backend` can run on `device` in this process, else the reason. Creates no CUDA context.
Status check_backend(Backend backend, Device device);

// The threads of the cpu back end. Results do not depend on the count; 0 restores the default.
void set_cpu_threads(int threads);
int cpu_threads();

}  // namespace sparsemla
