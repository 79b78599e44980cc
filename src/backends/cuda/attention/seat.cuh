// A thread's place in its CTA's work.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/config.cuh"
#include "backends/cuda/attention/params.h"
#include "backends/cuda/ptx/registers.cuh"

namespace sparsemla::gpu::attention {

struct ThreadCoord {
  int lane;
  int warp;  // Within its role.
  int role;
  int cta_group;
  int first_q_row;  // Of this CTA, among those of a group.

  // Its place in an MMA's result: rows `row()` and 8 below, and columns `column()` and the next of every 8.
  __device__ __forceinline__ int row() const { return lane / 4; }
  __device__ __forceinline__ int column() const { return lane % 4 * 2; }
};

// The compiler cannot tell that two seats are equal, so taking one again frees the registers of all that was derived
// from the last.
template <class Config>
__device__ __forceinline__ ThreadCoord thread_coord(const Params& params) {
  constexpr int kRoleWarps = Config::kTileKeys / kWarpKeys;
  uint32_t thread = 0;
  int32_t block = 0;
  ptx::read_thread_and_cta(thread, block);
  // The shuffle tells the compiler that a warp stays together.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(thread / kWarpSize), 0);
  __builtin_assume(warp >= 0 && warp < Config::kThreads / kWarpSize);
  const int32_t worker = max(block - params.warm_up_ctas, 0);
  return {static_cast<int>(thread % kWarpSize), warp % kRoleWarps, warp / kRoleWarps,
          block < params.warm_up_ctas ? kWarmUpGroup : params.group_ctas.quotient(worker),
          params.group_ctas.remainder(worker) * Config::kQRows};
}

// For a whole warp. The compiler then keeps the lane in a register, and works out nothing from it any earlier. Left to
// itself, it reads the special register at each use, or holds addresses for a rare branch in registers.
__device__ __forceinline__ ThreadCoord with_pinned_lane(ThreadCoord coord) {
  coord.lane = static_cast<int>(static_cast<unsigned>(__shfl_sync(kAllLanes, coord.lane, coord.lane)) % kWarpSize);
  return coord;
}

// Code that runs for the first time must come from memory, and would queue there behind the keys for microseconds. So
// one CTA rehearses it while earlier kernels still run. What it reads may be stale, which is safe as any value is.
__device__ __forceinline__ void pdl_wait_unless_warming_up(const ThreadCoord& coord) {
  if (coord.cta_group != kWarmUpGroup) ptx::pdl_wait();
}

// The two values of a per-Q row array that belong to a thread's columns in one CTA of 8 Q rows.
__device__ __forceinline__ float2& q_row_pair(float* values, const ThreadCoord& coord, int block) {
  return *reinterpret_cast<float2*>(values + 8 * block + coord.column());
}

}  // namespace sparsemla::gpu::attention
