// Kernel launches. On Hopper each kernel may start while the one before it drains (programmatic dependent launch).
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "backends/backend.h"
#include "backends/cuda/common/device.h"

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

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;    // Dynamic.
  int cluster_blocks = 1;  // Along x; up to 16.
};

namespace launch_detail {

// Raises the kernel's limits once a device, and tells whether the code loaded there waits for earlier kernels.
template <auto kKernel>
cudaError_t prepare(int device, bool& overlaps) {
  enum State : uint8_t { kNew, kInOrder, kOverlapping };
  static std::atomic<State> states[kMaxDevices] = {};
  if (states[device].load(std::memory_order_acquire) == kNew) {
    cudaFuncAttributes attributes{};
    cudaError_t error = cudaFuncGetAttributes(&attributes, kKernel);
    if (error != cudaSuccess) return error;
    const int dynamic_bytes = device_info(device).shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
    error = cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes);
    const bool hopper_code = attributes.ptxVersion >= 90;
    if (error == cudaSuccess && hopper_code) {
      error = cudaFuncSetAttribute(kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    }
    if (error != cudaSuccess) return error;
    states[device].store(hopper_code ? kOverlapping : kInOrder, std::memory_order_release);
  }
  overlaps = states[device].load(std::memory_order_relaxed) == kOverlapping;
  return cudaSuccess;
}

}  // namespace launch_detail

// How many clusters of such a grid run at once; 0 if none can, or on an error. Clusters do not span the groups that
// multiprocessors come in, whose sizes differ from card to card.
template <auto kKernel>
int clusters_that_fit(int device, const Grid& grid) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .attrs = &attribute,
                                  .numAttrs = 1};
  bool overlaps = false;
  int clusters = 0;
  cudaError_t error = launch_detail::prepare<kKernel>(device, overlaps);
  if (error == cudaSuccess) error = cudaOccupancyMaxActiveClusters(&clusters, kKernel, &config);
  return cuda_status(error, "counting clusters").ok() ? clusters : 0;
}

template <auto kKernel, class... Arguments>
Status launch_kernel(const Launch& launch, const Grid& grid, const Arguments&... arguments) {
  bool overlaps = false;
  const cudaError_t prepared = launch_detail::prepare<kKernel>(launch.device, overlaps);
  if (prepared != cudaSuccess) return cuda_status(prepared, "loading a kernel");

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (overlaps) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(launch.stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  return cuda_status(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

}  // namespace sparsemla::gpu
