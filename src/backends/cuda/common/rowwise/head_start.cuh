// A small append is a chain of waits: for the lengths, a page id and the values. So its blocks fetch those to L2 while
// earlier kernels still run. Lengths that are stale then only spoil a guess.
#pragma once

#include <cstdint>

#include "backends/cuda/common/async_copy.cuh"
#include "formats/cache_view.h"

namespace sparsemla::gpu::rowwise {

// Memory bounds a larger grid, whose later blocks would only fetch everything twice.
__device__ __forceinline__ bool takes_head_start() {
#if __CUDA_ARCH__ >= 900
  constexpr unsigned kMostBlocks = 4096;
  return gridDim.x <= kMostBlocks;
#else
  return false;
#endif
}

__device__ __forceinline__ void prefetch_page_id(const CacheView& cache, int32_t request, int32_t index) {
  if (index < 0 || index >= cache.capacity()) return;
  prefetch_to_l2(cache.page_table + request * cache.table_stride + cache.page_size.quotient(index));
}

}  // namespace sparsemla::gpu::rowwise
