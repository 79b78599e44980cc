#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu {

// A block's work is `first_item`, which may have no tiles, and then the items of `share`.
template <int kThreads>
struct BlockPlan {
  int64_t warp_costs[kThreads / kWarpSize];
  ScoreShare share;
  ScoreItem first_item;
};

// By the block's first kThreads threads, which use barrier 1. They get requests from `request_at(index)`, and with
// kOneEach there are no more requests than threads. The plan may be read after another barrier.
template <int kThreads, bool kOneEach, class RequestAt>
__device__ __forceinline__ void write_plan(const ScoringView& scoring, const ScoreSchedule& schedule,
                                           const RequestAt& request_at, BlockPlan<kThreads>& plan) {
  const int32_t each = kOneEach ? 1 : ceil_div(scoring.batch.requests, kThreads);
  const int32_t first = static_cast<int32_t>(threadIdx.x) * each;
  Request request;
  int64_t own = 0;
  int64_t through = 0;
  if (warp_index() * kWarpSize * each < scoring.batch.requests) {
#pragma unroll 1
    for (int32_t index = 0; index < each && first + index < scoring.batch.requests; ++index) {
      request = request_at(first + index);
      own += schedule.cost(scoring, request);
    }
    through = warp_prefix_sum(own);
  }
  if (lane_index() == kWarpSize - 1) plan.warp_costs[warp_index()] = through;
  if (threadIdx.x == kThreads - 1) {
    plan.share = {};
    plan.first_item = {};
  }
  NamedBarrier<1, kThreads>::sync();
  if (own == 0) return;

  int64_t before = through - own;
  int64_t total = 0;
#pragma unroll 1
  for (int warp = 0; warp * kWarpSize * each < scoring.batch.requests; ++warp) {
    if (warp == warp_index()) before += total;
    total += plan.warp_costs[warp];
  }
  ScoreShare share = schedule.share_of_block(total, static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
  share = {first, share.begin - before, share.end - before};
  if (share.begin < 0 || share.begin >= own) return;
  if constexpr (kOneEach) plan.first_item = schedule.take_first_item(scoring, request, own, share);
  plan.share = share;
}

// For any batch, as it is in global memory. The plan has no first item, and may be read at once.
template <int kThreads>
__device__ __forceinline__ void find_share(const ScoringView& scoring, const ScoreSchedule& schedule,
                                           BlockPlan<kThreads>& plan) {
  const auto request_at = [&](int32_t index) { return scoring.batch.request(index); };
  write_plan<kThreads, false>(scoring, schedule, request_at, plan);
  NamedBarrier<1, kThreads>::sync();
}

// The block's whole share, found by one warp and returned in all its lanes.
__device__ __forceinline__ ScoreShare find_share_by_warp(const ScoringView& scoring, const ScoreSchedule& schedule) {
  const int32_t each = ceil_div(scoring.batch.requests, kWarpSize);
  const int32_t first = min(lane_index() * each, scoring.batch.requests);
  const int32_t last = first + min(each, scoring.batch.requests - first);
  int64_t own = 0;
#pragma unroll 1
  for (int32_t index = first; index < last; ++index) own += schedule.cost(scoring, scoring.batch.request(index));
  const int64_t through = warp_prefix_sum(own);
  const int64_t total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
  const ScoreShare share = schedule.share_of_block(total, static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
  if (share.begin >= total) return {};
  const int owner = __popc(__ballot_sync(kAllLanes, through <= share.begin));
  const int64_t before = __shfl_sync(kAllLanes, through - own, owner);
  return {owner * each, share.begin - before, share.end - before};
}

}  // namespace sparsemla::gpu
