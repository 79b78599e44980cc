// Reductions across the threads that share a row.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/sampling/mass.cuh"

namespace sparsemla::gpu::sampling {

inline constexpr int kThreads = 512;
inline constexpr int kWarps = kThreads / kWarpSize;

struct Minimum {
  static constexpr uint32_t kNeutral = UINT32_MAX;
  __device__ static uint32_t of_warp(uint32_t value) { return __reduce_min_sync(kAllLanes, value); }
};

struct Sum {
  static constexpr uint32_t kNeutral = 0;
  __device__ static uint32_t of_warp(uint32_t value) { return __reduce_add_sync(kAllLanes, value); }
};

template <class Operation>
__device__ __forceinline__ uint4 reduce_warp(uint4 fields) {
  return {Operation::of_warp(fields.x), Operation::of_warp(fields.y), Operation::of_warp(fields.z),
          Operation::of_warp(fields.w)};
}

// Sixteen bits a field, so that a whole team's add up without carries.
__device__ __forceinline__ uint4 to_fields(Mass mass) {
  const auto field = [mass](int index) { return static_cast<uint32_t>(mass >> (16 * index)) & 0xFFFF; };
  return {field(0), field(1), field(2), field(3)};
}

__device__ __forceinline__ Mass from_fields(uint4 fields) {
  return fields.x + (Mass{fields.y} << 16) + (Mass{fields.z} << 32) + (Mass{fields.w} << 48);
}

__device__ __forceinline__ Mass warp_sum(Mass mass) { return from_fields(reduce_warp<Sum>(to_fields(mass))); }

// Shared memory for reductions whose result every thread gets. The team must pass a barrier between two of them.
class Reducer {
 public:
  template <class Operation>
  __device__ uint4 reduce(const Cluster& team, uint4 fields) {
    constexpr uint32_t kNeutral = Operation::kNeutral;
    const uint4 neutral = {kNeutral, kNeutral, kNeutral, kNeutral};
    const int lane = lane_index();
    fields = reduce_warp<Operation>(fields);
    if (lane == 0) of_warps_[warp_index()] = fields;
    __syncthreads();
    fields = reduce_warp<Operation>(lane < kWarps ? of_warps_[lane] : neutral);
    if (team.alone()) return fields;
    if (threadIdx.x == 0) of_block_ = fields;
    team.sync_shared();
    return reduce_warp<Operation>(lane < team.size ? *team.shared_of(lane, &of_block_) : neutral);
  }

  // Ends with that barrier.
  __device__ Mass sum(const Cluster& team, Mass mass) {
    const uint4 fields = reduce<Sum>(team, to_fields(mass));
    team.sync_shared();
    return from_fields(fields);
  }

 private:
  uint4 of_warps_[kWarps];
  uint4 of_block_;
};

}  // namespace sparsemla::gpu::sampling
