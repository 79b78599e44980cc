// Index scores on Hopper. docs/kernels/index_scores.md explains the design.
#include <cstdint>

#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/index_scores/sm90/consumer.cuh"
#include "backends/cuda/index_scores/sm90/index_scores.h"
#include "backends/cuda/index_scores/sm90/producer.cuh"
#include "backends/cuda/index_scores/sm90/scheduler.cuh"
#include "backends/cuda/index_scores/swizzle.h"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/runtime/tensor_map.h"
#include "core/status_macros.h"

namespace sparsemla::gpu::sm90 {
namespace scores {
namespace {

template <class Shape, int kHeads>
__global__ void __launch_bounds__(Shape::kThreads, 1) score_kernel(const __grid_constant__ Params params) {
  auto& shared = gpu::shared_storage<Storage<Shape>>();
  // The scorers plan while the others set up the barriers and reach their own code. One barrier would do, but then
  // racecheck of CUDA 13.0 reports the loaders' reads of the plan.
  const auto await_plan = [] {
    gpu::NamedBarrier<0, Shape::kThreads>::sync();
    gpu::NamedBarrier<0, Shape::kThreads>::sync();
  };
  Gate gate(shared.verdict);
  const auto for_each_item = [&](const auto& visit) {
    await_plan();
    const gpu::ScoreItem first = shared.plan.first_item;
    if (first.tiles.empty()) gate.pass_without_item();
    shared.items.for_each(first, visit);
  };

  // The shuffle tells the compiler that the value is the same in all lanes.
  const int warp = __shfl_sync(gpu::kAllLanes, gpu::warp_index(), 0);
  if (warp < Shape::kScorerWarps) {
    make_plan(params, shared);
    __syncwarp();
    ptx::setmaxnreg_inc<Shape::kScorerRegisters>();
    Scorer<Shape, kHeads> scorer(params, shared, warp / kWarpgroupWarps);
    for_each_item([&](const gpu::ScoreItem& item) { scorer.score(item, gate); });
  } else {
    ptx::setmaxnreg_dec<Shape::kLoaderRegisters>();
    const int helper = warp - Shape::kScorerWarps;
    if (helper < kLoaderWarps) {
      if (threadIdx.x == Shape::kScorerThreads) {
        if (params.mapped) ptx::prefetch_tensor_map(params.key_map);
        shared.ring.barriers.init(1, Shape::kScorerWarps);
        ptx::fence_proxy_async();
      }
      __syncwarp();
      Loader<Shape::kStages> loader(params, shared.ring, helper);
      for_each_item([&](const gpu::ScoreItem& item) { loader.load(item, gate); });
    } else {
      if (gpu::lane_index() == 0) {
        shared.items.init(Shape::kScorerWarps + kLoaderWarps);
        shared.verdict.init();
      }
      __syncwarp();
      prefetch_page_table(params);
      await_plan();
      post_items(params, shared);
    }
    if (params.job.fills_rest) gpu::fill_rest(params.job, helper, kWarpgroupWarps);
  }
}

bool has_whole_tiles(const CacheView& cache) {
  const bool scales_aligned = ((reinterpret_cast<uintptr_t>(cache.scales) | cache.scale_page_stride) & 15) == 0;
  return cache.layout.width() == gpu::kScoreRowBytes && cache.page_size.value() % gpu::kScoreTile == 0 &&
         scales_aligned && cache.scale_row_stride == sizeof(float);
}

// Describes the keys as [pages, page size, 128] with one tile as the box. False if TMA cannot load this cache a tile at
// a time.
bool map_key_tiles(const CacheView& cache, CUtensorMap& map) {
  return has_whole_tiles(cache) && map_cache_rows(cache, gpu::kScoreRowBytes, gpu::kScoreTile, map);
}

// In columns of a product.
gpu::ScoreCosts costs_for(const ScoringView& scoring, int padded_heads) {
  constexpr int kLoadCost = 128;  // Loading a tile takes about as long as scoring it for this many columns.
  // Uneven shares only pay where a block can go faster than its part of the memory's rate.
  const bool has_slack = int64_t{scoring.rows} * padded_heads <= int64_t{scoring.batch.requests} * (kLoadCost / 2);
  return {.row = padded_heads, .load = kLoadCost, .change = 4 * kLoadCost, .lead = has_slack ? 8 * kLoadCost : 0};
}

template <class Shape, int kHeads>
Status launch_padded(const gpu::ScoreJob& job, const Launch& launch) {
  constexpr int kItemRows = Shape::kScorers * Shape::kColumns / kHeads;
  Params params{.key_map = {}, .job = job, .schedule = {job.target.rows, kItemRows, costs_for(job.scoring, kHeads)}};
  params.table_prefetch = small_table_size(job.scoring);
  params.mapped = map_key_tiles(job.scoring.cache, params.key_map);
  const gpu::Grid grid{.blocks = dim3(gpu::device_info(launch.device).sm_count),
                       .threads = Shape::kThreads,
                       .shared_bytes = sizeof(Storage<Shape>)};
  return gpu::launch_kernel<score_kernel<Shape, kHeads>>(launch, grid, params);
}

// Pads the heads to a power of two.
template <class Shape>
Status launch_scores(const gpu::ScoreJob& job, const Launch& launch) {
  if (job.scoring.heads <= kMinHeads) return launch_padded<Shape, kMinHeads>(job, launch);
  if (job.scoring.heads <= 32) return launch_padded<Shape, 32>(job, launch);
  if (job.scoring.heads <= 64) return launch_padded<Shape, 64>(job, launch);
  return launch_padded<Shape, 128>(job, launch);
}

}  // namespace
}  // namespace scores

namespace {

// Both kernels take any batch and give the same bits. The wide one is faster when requests have many rows.
Status run(const gpu::ScoreJob& job, const Launch& launch) {
  const ScoringView& scoring = job.scoring;
  const int64_t columns = int64_t{scoring.rows} * scoring.heads;
  const bool narrow = columns <= int64_t{scoring.batch.requests} * scores::Narrow::kColumns;
  SPARSEMLA_TRY(narrow ? scores::launch_scores<scores::Narrow>(job, launch)
                       : scores::launch_scores<scores::Wide>(job, launch));
  return gpu::hide_other_branches(job, launch);
}

}  // namespace

Status index_scores(const IndexScoresProblem& problem, const Launch& launch) {
  return run(gpu::ScoreJob::whole_matrix(problem), launch);
}

Status score_rows(const ScoringView& scoring, const gpu::ScoreTarget& target, const Launch& launch) {
  return run(gpu::ScoreJob::candidates_only(scoring, target), launch);
}

}  // namespace sparsemla::gpu::sm90
