#pragma once

#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/primitives/warp.cuh"

namespace sparsemla::gpu::attention {

// For a whole CTA: the sum of `total` and the lower threads' values. Then adds all values to `total`.
template <class T>
__device__ __forceinline__ T continue_block_scan(T value, T& total) {
  __shared__ T warp_state[kWarpSize];
  const T through_lane = warp_prefix_sum(value);
  __syncthreads();
  if (lane_index() == kWarpSize - 1) warp_state[warp_index()] = through_lane;
  __syncthreads();
  const T warp_total = lane_index() * kWarpSize < static_cast<int>(blockDim.x) ? warp_state[lane_index()] : 0;
  const T through_warp = warp_prefix_sum(warp_total);
  const T before = total + __shfl_sync(kAllLanes, through_warp - warp_total, warp_index()) + through_lane - value;
  total += __shfl_sync(kAllLanes, through_warp, kWarpSize - 1);
  return before;
}

}  // namespace sparsemla::gpu::attention
