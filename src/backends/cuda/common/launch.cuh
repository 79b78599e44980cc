// Kernel launches. On Hopper each kernel may start while the one before it drains (programmatic dependent launch).
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/common/launcher.h"

namespace sparsemla::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// Every kernel calls this before it writes global memory or trusts what it reads there, and before it ends.
// Code built for older GPUs is launched in plain stream order.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks take free places and run up to their wait_for_earlier_kernels.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

namespace launch_detail {

template <auto kKernel>
KernelHandle handle_of() {
  static std::array<LoadedKernel, kMaxDevices> loaded;
  return {reinterpret_cast<const void*>(kKernel), loaded};
}

// The kernel's type converts the arguments as a call would.
template <class... Parameters>
Status launch_as(void (*)(Parameters...), KernelHandle kernel, const Launch& launch, const Grid& grid,
                 const std::type_identity_t<Parameters>&... arguments) {
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  return launch_handle(kernel, launch, grid, addresses);
}

}  // namespace launch_detail

// How many clusters of such a grid run at once; 0 if none can, or on an error. Clusters do not span the groups that
// multiprocessors come in, whose sizes differ from card to card.
template <auto kKernel>
int clusters_that_fit(int device, const Grid& grid) {
  return count_clusters(launch_detail::handle_of<kKernel>(), device, grid);
}

template <auto kKernel, class... Arguments>
Status launch_kernel(const Launch& launch, const Grid& grid, const Arguments&... arguments) {
  return launch_detail::launch_as(kKernel, launch_detail::handle_of<kKernel>(), launch, grid, arguments...);
}

}  // namespace sparsemla::gpu
