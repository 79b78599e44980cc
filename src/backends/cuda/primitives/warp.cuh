// Sums and scans across the lanes of a warp. All 32 lanes must call them.
#pragma once

#include <cstdint>

#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu {

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

__device__ __forceinline__ int32_t warp_sum(int32_t value) { return __reduce_add_sync(kAllLanes, value); }

// For unsigned integers of 32 or 64 bits.
template <class T>
__device__ __forceinline__ T warp_max(T value) {
  const auto low = static_cast<uint32_t>(value);
  if constexpr (sizeof(T) == 4) {
    return __reduce_max_sync(kAllLanes, low);
  } else {
    const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(value >> 32));
    return T{high} << 32 | __reduce_max_sync(kAllLanes, value >> 32 == high ? low : 0U);
  }
}

template <class T>
__device__ __forceinline__ T warp_min(T value) {
  return ~warp_max(~value);
}

template <class T>
__device__ __forceinline__ T* pointer_of_lane(T* own, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), lane));
}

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

}  // namespace sparsemla::gpu
