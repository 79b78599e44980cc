// Copies of boxes that a tensor map describes. Unlike plain bulk copies they can swizzle.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "backends/cuda/common/barriers.cuh"

namespace sparsemla::sm90 {

// `map` is a kernel parameter, so this may come before wait_for_earlier_kernels.
__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box at (0, middle, outer) of a three-axis tensor.
__device__ __forceinline__ void copy_box(gpu::SharedAddress to, const CUtensorMap& map, int32_t middle, int32_t outer,
                                         gpu::PhaseBarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(0), "r"(middle), "r"(outer), "r"(barrier.address()), "l"(policy)
      : "memory");
}

}  // namespace sparsemla::sm90
