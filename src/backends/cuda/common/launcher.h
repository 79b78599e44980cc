// The host's side of a kernel launch, which does not depend on the kernel's type.
#pragma once

#include <vector_types.h>

#include <array>
#include <atomic>

#include "backends/backend.h"
#include "backends/cuda/common/device.h"

namespace sparsemla::gpu {

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;    // Dynamic.
  int cluster_blocks = 1;  // Along x; up to 16.
};

// What is known of a kernel on one device, from its first use there on.
struct LoadedKernel {
  std::atomic<bool> ready = false;
  bool overlaps = false;           // Whether the code loaded there waits for earlier kernels.
  unsigned long long context = 0;  // The id of the context that `function` belongs to.
  void* function = nullptr;        // The driver's handle.
};

struct KernelHandle {
  const void* symbol;
  std::array<LoadedKernel, kMaxDevices>& loaded;
};

// The device must be current. `arguments` point to the kernel's.
Status launch_handle(KernelHandle kernel, const Launch& launch, const Grid& grid, void** arguments);

int count_clusters(KernelHandle kernel, int device, const Grid& grid);

}  // namespace sparsemla::gpu
