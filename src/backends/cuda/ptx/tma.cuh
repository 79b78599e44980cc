// Copies by Hopper's copy engine, which report their bytes to a barrier.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/barrier.cuh"

namespace sparsemla::sm90 {

// Orders this thread's ordinary shared-memory accesses before those of the copy engine and of wgmma.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// For a whole warp: true in one lane, the same each time. The compiler knows it, and issues copies under it directly.
__device__ __forceinline__ bool elect_lane() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// One arrival; the phase also waits for `bytes` more to land.
__device__ __forceinline__ void arrive_expecting(gpu::PhaseBarrier& barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.address()), "r"(bytes)
               : "memory");
}

// The phase also waits for `bytes` more to land. It is not an arrival.
__device__ __forceinline__ void expect_bytes(gpu::PhaseBarrier& barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier.address()), "r"(bytes)
               : "memory");
}

// If `wanted`, one arrival on another block's copy of a barrier. That block must have started, and not have exited.
__device__ __forceinline__ void arrive_in_block(gpu::PhaseBarrier& barrier, uint32_t rank, bool wanted) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 remote; setp.ne.u32 p, %2, 0; @p mapa.shared::cluster.u32 remote, %0, %1; "
      "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier.address()),
      "r"(rank), "r"(uint32_t{wanted})
      : "memory");
}

// How long L2 should keep what a copy reads.
__device__ __forceinline__ uint64_t l2_policy(bool read_again) {
  uint64_t policy = 0;
  if (read_again) {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Both addresses and the size are multiples of 16.
__device__ __forceinline__ void bulk_copy(gpu::SharedAddress to, const void* from, uint32_t bytes,
                                          gpu::PhaseBarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

}  // namespace sparsemla::sm90
