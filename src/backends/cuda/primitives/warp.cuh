// Reductions across the lanes of a warp. All 32 lanes must call them.
#pragma once

#include <cstdint>

#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu {

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

__device__ __forceinline__ int32_t warp_sum(int32_t value) { return __reduce_add_sync(kAllLanes, value); }

__device__ __forceinline__ int64_t warp_sum(int64_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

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

}  // namespace sparsemla::gpu
