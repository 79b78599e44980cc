// Prefix sums over a warp or a CTA. All of its threads must call them.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/warp.cuh"

namespace sparsemla::gpu {

// The sum over this lane and the lower ones.
template <class T>
__device__ __forceinline__ T warp_prefix_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += lower;
  }
  return value;
}

// The sum over this lane and the higher ones.
template <class T>
__device__ __forceinline__ T warp_suffix_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T higher = __shfl_down_sync(kAllLanes, value, distance);
    if (lane_index() + distance < kWarpSize) value += higher;
  }
  return value;
}

// For int32_t or int64_t. It lives in shared memory, and a barrier must separate two scans.
template <class T, int kMaxThreads>
class CtaScan {
 public:
  // Returns the sum over the lower threads. `sync` is a barrier among the first `warps` warps, which all call this.
  template <class Sync>
  __device__ __forceinline__ T exclusive_sum(T own, T& total, int warps, const Sync& sync) {
    const T through_lane = warp_prefix_sum(own);
    if (lane_index() == kWarpSize - 1) warp_sums_[warp_index()] = through_lane;
    sync();
    const T sum = lane_index() < warps ? warp_sums_[lane_index()] : 0;
    total = warp_sum(sum);
    return warp_sum(lane_index() < warp_index() ? sum : 0) + through_lane - own;
  }

  __device__ __forceinline__ T exclusive_sum(T own, T& total, int warps = kMaxThreads / kWarpSize) {
    return exclusive_sum(own, total, warps, [] { __syncthreads(); });
  }

 private:
  T warp_sums_[kMaxThreads / kWarpSize];
};

}  // namespace sparsemla::gpu
