// Finds a CTA's share of the work (schedule.h) from the request lengths in device memory.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::index_scores {

// A CTA's work is `first_item`, which may have no tiles, and then the items of `share`.
template <int kThreads>
struct CtaPlan {
  int64_t warp_costs[kThreads / kWarpSize];
  ScoreShare share;
  ScoreItem first_item;
};

// Called by the CTA's first kThreads threads, which synchronise on named barrier 1. They take a prefix sum of the
// requests' costs, and the thread in whose requests the CTA's share begins writes the plan. With kOnePerThread there
// are no more requests than threads. The plan may be read after one more barrier.
template <int kThreads, bool kOnePerThread, class RequestAt>
__device__ __forceinline__ void write_cta_plan(const ScoringView& scoring, const ScoreSchedule& schedule,
                                               const RequestAt& request_at, CtaPlan<kThreads>& plan) {
  const int32_t per_thread = kOnePerThread ? 1 : ceil_div(scoring.batch.requests, kThreads);
  const int32_t first = static_cast<int32_t>(threadIdx.x) * per_thread;
  Request request;
  int64_t own = 0;
  int64_t inclusive = 0;
  if (warp_index() * kWarpSize * per_thread < scoring.batch.requests) {
#pragma unroll 1
    for (int32_t index = 0; index < per_thread && first + index < scoring.batch.requests; ++index) {
      request = request_at(first + index);
      own += schedule.cost(scoring, request);
    }
    inclusive = warp_prefix_sum(own);
  }
  if (lane_index() == kWarpSize - 1) plan.warp_costs[warp_index()] = inclusive;
  if (threadIdx.x == kThreads - 1) {
    plan.share = {};
    plan.first_item = {};
  }
  NamedBarrier<1, kThreads>::sync();
  if (own == 0) return;

  // CtaScan would take ten 64-bit shuffles here, on the critical path of decode. Up to 32 requests take one iteration.
  int64_t before = inclusive - own;
  int64_t total = 0;
#pragma unroll 1
  for (int warp = 0; warp * kWarpSize * per_thread < scoring.batch.requests; ++warp) {
    if (warp == warp_index()) before += total;
    total += plan.warp_costs[warp];
  }
  ScoreShare share = schedule.share_of_cta(total, static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
  share = {first, share.begin - before, share.end - before};
  if (share.begin < 0 || share.begin >= own) return;
  if constexpr (kOnePerThread) plan.first_item = schedule.take_first_item(scoring, request, own, share);
  plan.share = share;
}

// For any batch, as it is in global memory. The plan has no first item, and may be read at once.
template <int kThreads>
__device__ __forceinline__ void find_share(const ScoringView& scoring, const ScoreSchedule& schedule,
                                           CtaPlan<kThreads>& plan) {
  const auto request_at = [&](int32_t index) { return scoring.batch.request(index); };
  write_cta_plan<kThreads, false>(scoring, schedule, request_at, plan);
  NamedBarrier<1, kThreads>::sync();
}

// The CTA's whole share, found by one warp and returned in all its lanes.
__device__ __forceinline__ ScoreShare find_share_by_warp(const ScoringView& scoring, const ScoreSchedule& schedule) {
  const int32_t per_thread = ceil_div(scoring.batch.requests, kWarpSize);
  const int32_t first = min(lane_index() * per_thread, scoring.batch.requests);
  const int32_t last = first + min(per_thread, scoring.batch.requests - first);
  int64_t own = 0;
#pragma unroll 1
  for (int32_t index = first; index < last; ++index) own += schedule.cost(scoring, scoring.batch.request(index));
  const int64_t inclusive = warp_prefix_sum(own);
  const int64_t total = __shfl_sync(kAllLanes, inclusive, kWarpSize - 1);
  const ScoreShare share = schedule.share_of_cta(total, static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
  if (share.begin >= total) return {};
  const int owner = __popc(__ballot_sync(kAllLanes, inclusive <= share.begin));
  const int64_t before = __shfl_sync(kAllLanes, inclusive - own, owner);
  return {owner * per_thread, share.begin - before, share.end - before};
}

}  // namespace sparsemla::gpu::index_scores
