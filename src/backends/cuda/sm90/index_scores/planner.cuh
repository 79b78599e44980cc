// Which items a block scores.
//
// Planning takes as long as scoring a short context, so it is done while the kernel before this one still runs. That
// kernel may yet change the batch. So the plan is made from a copy, and made again if the batch then differs from it.
#pragma once

#include "backends/cuda/common/async_copy.cuh"
#include "backends/cuda/sm90/index_scores/storage.cuh"

namespace sparsemla::sm90::scores {

// Returns, in every thread, whether the copy changed.
template <int kThreads>
__device__ __forceinline__ bool refresh(BatchCopy<kThreads>& copy, const BatchView& batch) {
  const int request = static_cast<int>(threadIdx.x);
  bool changed = false;
  if (request < batch.requests) {
    const int32_t offset = batch.row_offsets[request];
    const int32_t length = batch.cache_lengths[request];
    changed = offset != copy.row_offsets[request] || length != copy.cache_lengths[request];
    copy.row_offsets[request] = offset;
    copy.cache_lengths[request] = length;
  }
  if (request == kThreads - 1) {
    const int32_t end = batch.row_offsets[batch.requests];
    changed = changed || end != copy.row_offsets[batch.requests];
    copy.row_offsets[batch.requests] = end;
  }
  return __syncthreads_or(changed ? 1 : 0) != 0;
}

// Each warpgroup takes one of the item's first rows.
__device__ __forceinline__ void prefetch_queries(const ScoringView& scoring, const gpu::ScoreItem& item) {
  const int head = static_cast<int>(threadIdx.x) % kWarpgroupThreads;
  const int32_t row = item.rows.begin + static_cast<int>(threadIdx.x) / kWarpgroupThreads;
  if (head >= scoring.heads || row >= item.rows.end) return;
  gpu::prefetch_to_l2(scoring.q.row(row, head));
  gpu::prefetch_to_l2(scoring.weights.row(row) + head);
}

// The page ids of the item's first tiles. Prefetching the keys as well costs more time than it saves.
__device__ __forceinline__ void prefetch_page_ids(const CacheView& cache, const gpu::ScoreItem& item) {
  const int32_t tile = item.tiles.begin + static_cast<int>(threadIdx.x);
  if (threadIdx.x >= gpu::kWarpSize * kLoaderWarps || tile >= item.tiles.end) return;
  const int32_t* table_row = cache.page_table + item.request.index * cache.table_stride;
  gpu::prefetch_to_l2(table_row + cache.page_size.quotient(tile * gpu::kScoreTile));
}

// By the whole block. It includes the wait for earlier kernels.
template <int kThreads>
__device__ __forceinline__ void begin_plan(const Params& params, BatchCopy<kThreads>& copy,
                                           gpu::BlockPlan<kThreads>& plan) {
  const ScoringView& scoring = params.job.scoring;
  if (scoring.batch.requests <= kThreads && scoring.bounds.starts == nullptr && scoring.bounds.ends == nullptr) {
    ScoringView guess = scoring;
    guess.batch.row_offsets = copy.row_offsets;
    guess.batch.cache_lengths = copy.cache_lengths;
    guess.bounds = {};
    refresh(copy, scoring.batch);
    gpu::find_share(guess, params.schedule, plan);
    prefetch_queries(scoring, plan.first_item);
    prefetch_page_ids(scoring.cache, plan.first_item);
    gpu::wait_for_earlier_kernels();
    gpu::let_next_kernel_start();
    if (!refresh(copy, scoring.batch)) return;
  }
  gpu::wait_for_earlier_kernels();
  gpu::let_next_kernel_start();
  gpu::find_share(scoring, params.schedule, plan);
}

// By one warp.
template <int kThreads>
__device__ __forceinline__ void post_items(const Params& params, const gpu::BlockPlan<kThreads>& plan,
                                           ItemQueue& items) {
  if (gpu::lane_index() == 0) {
    gpu::RingPosition at;
    items.post(at, plan.first_item);
    bool is_first = true;
    params.schedule.for_each_item(params.job.scoring, plan.share, [&](const gpu::ScoreItem& item) {
      if (!is_first) items.post(at, item);
      is_first = false;
      return true;
    });
    items.post(at, {});
  }
  __syncwarp();
}

}  // namespace sparsemla::sm90::scores
