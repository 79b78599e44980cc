// cp.async: copies from global to shared memory that hold no registers while in flight.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"

namespace sparsemla::gpu::ptx {

// Copies 4, 8 or 16 aligned bytes. If not `wanted` it reads nothing and writes zeros.
template <int kBytes>
__device__ __forceinline__ void cp_async(SharedAddress to, const void* from, bool wanted = true) {
  const int read_bytes = wanted ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read_bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(read_bytes)
                 : "memory");
  }
}

// The same for 16 bytes, with an L2 policy.
__device__ __forceinline__ void cp_async_16(SharedAddress to, const void* from, bool wanted, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(wanted ? 16 : 0), "l"(policy)
               : "memory");
}

__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are in flight.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace sparsemla::gpu::ptx
