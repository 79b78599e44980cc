// cp.async: copies from global to shared memory that hold no registers while in flight.
#pragma once

#include "backends/cuda/ptx/shared_memory.cuh"

namespace sparsemla::gpu {

// Copies 4, 8 or 16 aligned bytes. If not `wanted` it reads nothing and writes zeros.
template <int kBytes>
__device__ __forceinline__ void copy_async(SharedAddress to, const void* from, bool wanted = true) {
  const int read_bytes = wanted ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read_bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(read_bytes)
                 : "memory");
  }
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A hint that returns no data, so it may come before wait_for_earlier_kernels.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A load under a predicate, where the compiler would put the address's arithmetic under a branch.
__device__ __forceinline__ int32_t load_or(bool wanted, const int32_t* from, int32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.s32 %0, [%2]; }"
               : "+r"(otherwise)
               : "r"(uint32_t{wanted}), "l"(from)
               : "memory");
  return otherwise;
}

}  // namespace sparsemla::gpu
