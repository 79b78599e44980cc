// Hopper's TMA loads, which report their bytes to an mbarrier. cuda::ptx has no forms with an L2 policy.
#pragma once

#include <cuda.h>
#include <cstdint>

#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/memory.cuh"

namespace sparsemla::gpu::ptx {

// Orders this thread's ordinary shared-memory accesses before those of TMA and of wgmma.
__device__ __forceinline__ void fence_proxy_async() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

// For a whole warp: true in one lane, the same each time. The compiler knows it, and issues copies under it directly.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Both addresses and the size are multiples of 16.
__device__ __forceinline__ void tma_load_1d(SharedAddress to, const void* from, uint32_t bytes, Mbarrier& barrier,
                                            uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// `map` is a kernel parameter, so this may come before pdl_wait.
__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads the box that starts at `corner` of a three-axis tensor. Unlike a 1D load, it can swizzle.
__device__ __forceinline__ void tma_load_3d(SharedAddress to, const CUtensorMap& map, int3 corner, Mbarrier& barrier,
                                            uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// The same, to this address and this barrier in both CTAs of a cluster of two.
__device__ __forceinline__ void tma_load_3d_multicast(SharedAddress to, const CUtensorMap& map, int3 corner,
                                                      Mbarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address()), "h"(uint16_t{3}), "l"(policy)
      : "memory");
}

}  // namespace sparsemla::gpu::ptx
