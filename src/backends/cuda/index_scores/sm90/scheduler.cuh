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

// All of a small table, or else the first line of each request's row, which is all that a short request reads.
inline TablePrefetch table_prefetch_for(const ScoringView& scoring) {
  constexpr int64_t kMaxIds = 64 << 10;
  constexpr int kIdsPerCacheLine = 32;
  if (scoring.batch.requests == 0 || scoring.cache.table_width == 0) return {};
  const int64_t ids = (scoring.batch.requests - 1) * scoring.cache.table_stride + scoring.cache.table_width;
  if (ids > kMaxIds) return {scoring.batch.requests, scoring.cache.table_stride};
  return {ceil_div(static_cast<int32_t>(max_of<int64_t>(ids, 0)), kIdsPerCacheLine), kIdsPerCacheLine};
}

// This and the functions below are for the scheduler warp. The first CTAs start first, and their prefetch spares the
// late ones a read from DRAM, which is saturated by then.
__device__ __forceinline__ void prefetch_page_table(const Params& params) {
  const auto [lines, step] = params.table_prefetch;
  const int32_t line = static_cast<int32_t>(blockIdx.x) * kWarpSize + lane_index();
  if (line < lines) ptx::prefetch_l2(params.job.scoring.cache.page_table + line * step);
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

__device__ __forceinline__ ScoreTarget target_of(const ScoreJob& job, const ScoreTarget& chunk, const ScoreItem& item) {
  if (!job.chunk.packed) return {};
  return packed_target(job.scoring, job.chunk.space, chunk, item.request, item.rows);
}

// Whether a packed chunk has room for its rows. If so, the plan's first item gets its target.
template <class Config>
__device__ __forceinline__ bool find_room(const ScoreJob& job, Storage<Config>& shared) {
  if (packed_floats(job.scoring, job.chunk.space, job.chunk.target.rows) > job.chunk.space.floats) return false;
  const ScoreTarget first = target_of(job, job.chunk.target, shared.plan.first_item);
  if (lane_index() == 0) shared.target = first;
  return true;
}

template <class Config>
__device__ __forceinline__ void push_items(const ScoreJob& job, const ScoreTarget& chunk, const ScoreShare& share,
                                           Storage<Config>& shared, PipelineState& at) {
  shared.schedule.for_each_item(job.scoring, share, [&](const ScoreItem& item) {
    shared.items.push(at, item, [&](const ScoreItem& queued) { return target_of(job, chunk, queued); });
    return true;
  });
}

// Waits for the previous kernel, checks the plan, and feeds the item queue.
template <class Config>
__device__ __forceinline__ void schedule_items(const Params& params, Storage<Config>& shared) {
  const ScoringView& scoring = params.job.scoring;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const bool valid = !plans_before_pdl_wait<Config>(scoring) || matches(shared.requests, scoring.batch);
  const bool is_idle = valid && shared.plan.share.begin == shared.plan.share.end;
  const bool scores = !is_idle && (!params.job.chunk.packed || find_room(params.job, shared));
  // The first CTA is idle only if all are.
  static_assert(kClearedWords == kWarpSize);
  if (params.job.chunk.packed && !scores && blockIdx.x == 0) params.job.chunk.target.scores.data[lane_index()] = 0;
  if (lane_index() == 0) shared.plan_check.publish(valid && scores);
  __syncwarp();

  ScoreShare share;
  if (scores) share = valid ? shared.plan.share : find_share_by_warp(scoring, shared.schedule, blockIdx.x, gridDim.x);
  PipelineState at;
  push_items(params.job, params.job.chunk.target, share, shared, at);
  shared.items.push_end(at, [] {});
}

}  // namespace sparsemla::gpu::index_scores::sm90
