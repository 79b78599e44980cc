// How the kernels of a chunk find its target.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/score_rows.h"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/pdl.cuh"
#include "backends/cuda/ptx/registers.cuh"

namespace sparsemla::gpu {

// The first score kernel waits for the plan before it lets the next kernel start. So all later ones may read it before
// their own PDL wait.
__device__ __forceinline__ ScoreTarget load_target(const ScoreChunk& chunk) {
  if (chunk.planned == nullptr) return chunk.target;
  if (chunk.follows_plan) ptx::pdl_wait();
  const auto* from = reinterpret_cast<const uint4*>(chunk.planned);
  const uint4 pieces[] = {__ldcg(from), __ldcg(from + 1), __ldcg(from + 2)};
  return bits_as<ScoreTarget>(pieces);
}

// For a whole warp: the floats that packed rows take, or some number above `space.floats`. Each lane counts every
// `step`-th request, from `first` on.
__device__ __forceinline__ int32_t packed_floats(const ScoringView& scoring, const ScoreSpace& space, Range rows,
                                                 int32_t first = lane_index(), int32_t step = kWarpSize) {
  const auto saturated = [&](int64_t floats) {
    return static_cast<uint32_t>(min_of<int64_t>(floats, space.floats + 1));
  };
  int64_t own = 0;
#pragma unroll 1
  for (int32_t index = first; index < scoring.batch.requests; index += step)
    own += space.floats_for(scoring, scoring.batch.request(index), rows);
  return static_cast<int32_t>(saturated(__reduce_add_sync(kAllLanes, saturated(own))));
}

// The same for all kThreads threads of a CTA, and for two ranges at once. It may be called once.
template <int kThreads>
__device__ __forceinline__ int2 packed_floats_by_cta(const ScoringView& scoring, const ScoreSpace& space, Range rows,
                                                     Range other_rows) {
  __shared__ int2 of_warps[kThreads / kWarpSize];
  int2 own{};
  if (warp_index() * kWarpSize < scoring.batch.requests) {
    own = {packed_floats(scoring, space, rows, threadIdx.x, kThreads),
           packed_floats(scoring, space, other_rows, threadIdx.x, kThreads)};
  }
  if (lane_index() == 0) of_warps[warp_index()] = own;
  __syncthreads();
  own = lane_index() < kThreads / kWarpSize ? of_warps[lane_index()] : int2{};
  return {warp_sum(own.x), warp_sum(own.y)};
}

// For a whole warp: the target of some rows of one request in a packed chunk.
__device__ __forceinline__ ScoreTarget packed_target(const ScoringView& scoring, const ScoreSpace& space,
                                                     const ScoreTarget& chunk, const Request& request, Range rows) {
  const int32_t before = packed_floats(scoring, space, {chunk.rows.begin, rows.begin}, ptx::read_thread() % kWarpSize);
  return space.packed_target(chunk.scores.data, scoring, request, rows, before);
}

// For a CTA without work. One thread's wait is enough to make the launch end after the one before.
__device__ __forceinline__ void leave_early() {
  ptx::pdl_launch_dependents();
  if (blockIdx.x == 0 && threadIdx.x == 0) ptx::pdl_wait();
}

}  // namespace sparsemla::gpu
