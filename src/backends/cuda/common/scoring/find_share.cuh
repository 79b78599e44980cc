#pragma once

#include <cstdint>

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/common/scoring/schedule.h"
#include "backends/cuda/common/warp.cuh"

namespace sparsemla::gpu {

template <int kThreads>
struct BlockPlan {
  int64_t warp_costs[kThreads / kWarpSize];
  ScoreShare share;
  ScoreItem first_item;
};

// The whole block sets the share and its first item. With a request for each thread, it waits for memory only once.
template <int kThreads>
__device__ __forceinline__ void find_share(const ScoringView& scoring, const ScoreSchedule& schedule,
                                           BlockPlan<kThreads>& plan) {
  const int thread = static_cast<int>(threadIdx.x);
  const int32_t each = ceil_div(scoring.batch.requests, kThreads);
  const int32_t first = min(thread * each, scoring.batch.requests);
  const int32_t last = first + min(each, scoring.batch.requests - first);
  int64_t own = 0;
#pragma unroll 1
  for (int32_t index = first; index < last; ++index) own += schedule.cost(scoring, scoring.batch.request(index));

  const int64_t through = warp_prefix_sum(own);
  if (lane_index() == kWarpSize - 1) plan.warp_costs[warp_index()] = through;
  if (thread == 0) {
    plan.share = {};
    plan.first_item = {};
  }
  __syncthreads();

  if (own > 0) {
    int64_t before = through - own;
    int64_t total = 0;
#pragma unroll
    for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
      if (warp == warp_index()) before += total;
      total += plan.warp_costs[warp];
    }
    const ScoreShare share = ScoreShare::of_block(total, static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
    if (before <= share.begin && share.begin < before + own) {
      plan.share = {first, share.begin - before, share.end - before};
      schedule.for_each_item(scoring, plan.share, [&](const ScoreItem& item) {
        plan.first_item = item;
        return false;
      });
    }
  }
  __syncthreads();
}

}  // namespace sparsemla::gpu
