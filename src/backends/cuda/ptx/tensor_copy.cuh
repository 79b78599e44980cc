// Copies of boxes that a tensor map describes. Unlike plain bulk copies they can swizzle.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "backends/cuda/ptx/barrier.cuh"

namespace sparsemla::sm90 {

// `map` is a kernel parameter, so this may come before wait_for_earlier_kernels.
__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box that starts at `corner` of a three-axis tensor.
__device__ __forceinline__ void copy_box(gpu::SharedAddress to, const CUtensorMap& map, int3 corner,
                                         gpu::PhaseBarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// The same, to this place and this barrier in both blocks of a cluster of two.
__device__ __forceinline__ void copy_box_to_pair(gpu::SharedAddress to, const CUtensorMap& map, int3 corner,
                                                 gpu::PhaseBarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address()), "h"(uint16_t{3}), "l"(policy)
      : "memory");
}

}  // namespace sparsemla::sm90
