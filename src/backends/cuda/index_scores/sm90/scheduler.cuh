// Which work items a CTA scores.
//
// Planning takes as long as scoring a short context, so the consumers do it before pdl_wait, while the previous kernel
// still runs. That kernel may yet change the batch. So they keep a copy of what they read. After pdl_wait the scheduler
// warp compares the batch with the copy, and plans again if they differ.
#pragma once

#include "backends/cuda/index_scores/sm90/storage.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/memory.cuh"

namespace sparsemla::gpu::index_scores::sm90 {

template <class Config>
__device__ __forceinline__ bool plans_before_pdl_wait(const ScoringView& scoring) {
  return scoring.batch.requests <= Config::kConsumerThreads && scoring.bounds.starts == nullptr &&
         scoring.bounds.ends == nullptr;
}

// Called by all consumer threads.
template <class Config>
__device__ __forceinline__ void make_plan(const Params& params, const ScoreSchedule& schedule,
                                          Storage<Config>& shared) {
  const ScoringView& scoring = params.job.scoring;
  if (plans_before_pdl_wait<Config>(scoring)) [[likely]] {
    ScoringView unbounded = scoring;
    unbounded.bounds = {};
    const auto request_at = [&](int32_t index) {
      const RequestWords copy = RequestWords::read(scoring.batch, index);
      shared.requests[index] = copy;
      return copy.request(scoring.batch, index);
    };
    write_cta_plan<Config::kConsumerThreads, true>(unbounded, schedule, request_at, shared.plan);
  } else {
    ptx::pdl_wait();
    find_share(scoring, schedule, shared.plan);
  }
}

// How many page ids the table spans, or 0 if they are too many to prefetch.
inline int32_t small_table_size(const ScoringView& scoring) {
  constexpr int64_t kMaxIds = 64 << 10;
  const int64_t ids = (scoring.batch.requests - 1) * scoring.cache.table_stride + scoring.cache.table_width;
  return ids <= kMaxIds ? static_cast<int32_t>(max_of<int64_t>(ids, 0)) : 0;
}

// This and the functions below are for the scheduler warp. The first CTAs start first, and their prefetch spares the
// late ones a read from DRAM, which is saturated by then.
__device__ __forceinline__ void prefetch_page_table(const Params& params) {
  constexpr int kIdsPerCacheLine = 32;
  const int32_t id = (static_cast<int32_t>(blockIdx.x) * kWarpSize + lane_index()) * kIdsPerCacheLine;
  if (id < params.table_prefetch) ptx::prefetch_l2(params.job.scoring.cache.page_table + id);
}

__device__ __forceinline__ bool matches(const RequestWords* copies, const BatchView& batch) {
  constexpr int kInFlight = 4;
  uint32_t differences = 0;
#pragma unroll 1
  for (int32_t first = lane_index(); first < batch.requests; first += kInFlight * kWarpSize) {
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const int32_t index = min(first + step * kWarpSize, batch.requests - 1);
      differences |= RequestWords::read(batch, index).differences(copies[index]);
    }
  }
  return __all_sync(kAllLanes, differences == 0);
}

// Waits for the previous kernel, checks the plan, and feeds the item queue.
template <class Config>
__device__ __forceinline__ void schedule_items(const Params& params, Storage<Config>& shared) {
  const ScoringView& scoring = params.job.scoring;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const bool valid = !plans_before_pdl_wait<Config>(scoring) || matches(shared.requests, scoring.batch);
  if (lane_index() == 0) shared.plan_check.publish(valid);
  __syncwarp();

  PipelineState at;
  const ScoreShare share = valid ? shared.plan.share : find_share_by_warp(scoring, shared.schedule);
  shared.schedule.for_each_item(scoring, share, [&](const ScoreItem& item) {
    shared.items.push(at, item);
    return true;
  });
  shared.items.push(at, {});
}

}  // namespace sparsemla::gpu::index_scores::sm90
