// The host's side of a kernel launch, which does not depend on the kernel's type.
#pragma once

#include <vector_types.h>

#include <array>
#include <atomic>

#include "backends/backend.h"
#include "backends/cuda/runtime/device.h"

namespace sparsemla::gpu {

// A cluster needs a free SM for each CTA within one GPC, of which an H100 has 16 or 18. So a cluster of 16 would wait
// for any long kernel of another stream that holds a few SMs in each, as NCCL's and DeepEP's do.
inline constexpr int kMaxClusterSize = 8;

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;  // Dynamic.
  int cluster_size = 1;  // Along x.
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

// For each size, how many clusters the stream's context runs at once if every CTA takes a whole SM. A green context
// has only some of the device's SMs, and may have none in groups that are large enough.
using ClusterCounts = std::array<int, kMaxClusterSize + 1>;

// Any kernel that is built for clusters gives the same counts.
const ClusterCounts& count_clusters(KernelHandle kernel, const Launch& launch);

}  // namespace sparsemla::gpu
