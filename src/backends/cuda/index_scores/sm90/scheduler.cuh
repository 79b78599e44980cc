// Which items a block scores.
//
// Planning takes as long as scoring a short context, so it is done while the kernel before this one still runs. That
// kernel may yet change the batch. So the plan is made from a copy, and made again if the batch then differs from it.
#pragma once

#include "backends/cuda/index_scores/sm90/storage.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"

namespace sparsemla::gpu::sm90::scores {

__device__ __forceinline__ RequestCopy copy_request(const BatchView& batch, int32_t index) {
  return {batch.row_offsets[index], batch.row_offsets[index + 1], batch.cache_lengths[index]};
}

template <class Shape>
__device__ __forceinline__ bool plans_early(const ScoringView& scoring) {
  return scoring.batch.requests <= Shape::kScorerThreads && scoring.bounds.starts == nullptr &&
         scoring.bounds.ends == nullptr;
}

// By the scorers.
template <class Shape>
__device__ __forceinline__ void make_plan(const Params& params, Storage<Shape>& shared) {
  const ScoringView& scoring = params.job.scoring;
  if (plans_early<Shape>(scoring)) [[likely]] {
    ScoringView unbounded = scoring;
    unbounded.bounds = {};
    const auto request_at = [&](int32_t index) {
      const RequestCopy copy = copy_request(scoring.batch, index);
      shared.requests[index] = copy;
      return scoring.batch.request_from(index, copy.first_row, copy.end_row, copy.length);
    };
    gpu::write_plan<Shape::kScorerThreads, true>(unbounded, params.schedule, request_at, shared.plan);
  } else {
    ptx::pdl_wait();
    gpu::find_share(scoring, params.schedule, shared.plan);
  }
}

// How many page ids the table spans, or 0 if they are too many to prefetch.
inline int32_t small_table_size(const ScoringView& scoring) {
  constexpr int64_t kMostIds = 64 << 10;
  const int64_t ids = (scoring.batch.requests - 1) * scoring.cache.table_stride + scoring.cache.table_width;
  return ids <= kMostIds ? static_cast<int32_t>(max_of<int64_t>(ids, 0)) : 0;
}

// By one warp, as is all below. The first blocks start first, and spare the late ones a trip to a memory that is busy
// by then.
__device__ __forceinline__ void prefetch_page_table(const Params& params) {
  constexpr int kLineIds = 32;
  const int32_t id = (static_cast<int32_t>(blockIdx.x) * gpu::kWarpSize + gpu::lane_index()) * kLineIds;
  if (id < params.table_prefetch) ptx::prefetch_l2(params.job.scoring.cache.page_table + id);
}

__device__ __forceinline__ bool matches(const RequestCopy* copies, const BatchView& batch) {
  constexpr int kInFlight = 4;
  uint32_t differences = 0;
#pragma unroll 1
  for (int32_t first = gpu::lane_index(); first < batch.requests; first += kInFlight * gpu::kWarpSize) {
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const int32_t index = min(first + step * gpu::kWarpSize, batch.requests - 1);
      const RequestCopy now = copy_request(batch, index);
      const RequestCopy& then = copies[index];
      differences |= (now.first_row ^ then.first_row) | (now.end_row ^ then.end_row) | (now.length ^ then.length);
    }
  }
  return __all_sync(gpu::kAllLanes, differences == 0);
}

// It includes the wait for earlier kernels.
template <class Shape>
__device__ __forceinline__ void post_items(const Params& params, Storage<Shape>& shared) {
  const ScoringView& scoring = params.job.scoring;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const bool holds = !plans_early<Shape>(scoring) || matches(shared.requests, scoring.batch);
  if (gpu::lane_index() == 0) shared.verdict.give(holds);
  __syncwarp();

  gpu::PipelineState at;
  const gpu::ScoreShare share = holds ? shared.plan.share : gpu::find_share_by_warp(scoring, params.schedule);
  params.schedule.for_each_item(scoring, share, [&](const gpu::ScoreItem& item) {
    shared.items.post(at, item);
    return true;
  });
  shared.items.post(at, {});
}

}  // namespace sparsemla::gpu::sm90::scores
