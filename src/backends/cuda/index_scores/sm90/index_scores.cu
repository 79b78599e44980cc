// Index scores on Hopper. docs/kernels/index_scores.md explains the design.
#include <bit>
#include <cstdint>
#include <numeric>

#include "backends/cuda/index_scores/job.h"
#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/index_scores/sm90/consumer.cuh"
#include "backends/cuda/index_scores/sm90/producer.cuh"
#include "backends/cuda/index_scores/sm90/scheduler.cuh"
#include "backends/cuda/index_scores/swizzle.h"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/runtime/tensor_map.h"

namespace sparsemla::gpu::index_scores::sm90 {
namespace {

template <class Config, int kHeads>
__global__ void __launch_bounds__(Config::kThreads, 1) score_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<Storage<Config>>();
  if (params.job.chunk.planned != nullptr && !params.job.chunk.follows_plan) ptx::pdl_launch_dependents();
  const ScoreTarget target = load_target(params.job.chunk);
  // The vote tells the compiler that a warp stays together.
  if (__all_sync(kAllLanes, target.rows.empty())) return leave_early();
  const ScoreSchedule schedule = params.schedule.for_rows(target.rows);
  // The consumers plan while the other warps initialise the mbarriers and branch to their own code. One barrier would
  // do, but then racecheck of CUDA 13.0 reports the producers' reads of the plan.
  const auto await_plan = [] {
    NamedBarrier<0, Config::kThreads>::sync();
    NamedBarrier<0, Config::kThreads>::sync();
  };
  Speculation speculation(shared.plan_check);
  const auto for_each_item = [&](const auto& visit) {
    await_plan();
    const ScoreItem first = shared.plan.first_item;
    if (first.tiles.empty()) speculation.end_without_item();
    shared.items.for_each(first, visit);
  };

  // The shuffle tells the compiler that the value is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (warp < Config::kConsumerWarps) {
    make_plan(params, schedule, shared);
    __syncwarp();
    ptx::setmaxnreg_inc<Config::kConsumerRegisters>();
    Consumer<Config, kHeads> consumer(params, shared, warp / kWarpgroupWarps);
    for_each_item([&](const ScoreItem& item) { consumer.score(item, speculation); });
  } else {
    ptx::setmaxnreg_dec<Config::kProducerRegisters>();
    const int producer_warp = warp - Config::kConsumerWarps;
    if (producer_warp < kProducerWarps) {
      if (threadIdx.x == Config::kConsumerThreads) {
        if (params.uses_tma) ptx::prefetch_tensor_map(params.key_map);
        shared.stages.barriers.init(1, Config::kConsumerWarps);
        ptx::fence_proxy_async();
      }
      __syncwarp();
      Producer<Config::kStages> producer(params, shared.stages, producer_warp);
      for_each_item([&](const ScoreItem& item) { producer.load(item, speculation); });
    } else {
      if (lane_index() == 0) {
        shared.items.init(Config::kConsumerWarps + kProducerWarps);
        shared.plan_check.init();
        shared.target = target;
        shared.schedule = schedule;
      }
      __syncwarp();
      prefetch_page_table(params);
      await_plan();
      schedule_items(params, shared);
    }
    if (params.job.fills_rest) fill_rest(params.job, producer_warp, kWarpgroupWarps);
  }
}

// Describes the keys as [pages, page size, 128] for TMA, if it can load them. A box is a tile, or as much of one as
// always lies in one page.
void map_keys(const CacheView& cache, Params& params) {
  constexpr int kLeastBoxKeys = 16;
  const int box_keys = std::gcd(cache.page_size.value(), kScoreTile);
  const bool scales_aligned = ((reinterpret_cast<uintptr_t>(cache.scales) | cache.scale_page_stride) & 15) == 0;
  params.box_shift = std::countr_zero(static_cast<unsigned>(kScoreTile / box_keys));
  params.uses_tma = cache.layout.width() == kScoreRowBytes && box_keys >= kLeastBoxKeys && scales_aligned &&
                    cache.scale_row_stride == sizeof(float) &&
                    map_cache_rows(cache, kScoreRowBytes, box_keys, params.key_map);
}

// The unit is one MMA column of one tile. The values are estimates, and only steer the balance.
ScoreCosts costs_for(const ScoringView& scoring, int padded_heads) {
  constexpr int kLoadCost = 128;  // Loading a tile takes about as long as scoring it for this many columns.
  // Uneven shares only pay where the MMAs are so narrow that a CTA can go faster than its part of the DRAM bandwidth.
  const bool has_slack = int64_t{scoring.rows} * padded_heads <= int64_t{scoring.batch.requests} * (kLoadCost / 2);
  return {.row = padded_heads,
          .load = kLoadCost,
          .query_switch = 4 * kLoadCost,
          .head_start = has_slack ? 8 * kLoadCost : 0};
}

template <class Config, int kHeads>
Status launch_padded(const ScoreJob& job, const Launch& launch) {
  constexpr int kItemRows = Config::kConsumers * Config::kColumns / kHeads;
  const ScoreSchedule schedule(job.chunk.target.rows, kItemRows, costs_for(job.scoring, kHeads));
  Params params{
      .key_map = {}, .job = job, .schedule = schedule.without_short_rows(job.scoring, job.chunk.most_unscored)};
  params.table_prefetch = small_table_size(job.scoring);
  map_keys(job.scoring.cache, params);
  const Grid grid{.blocks = dim3(device_info(launch.device).sm_count),
                  .threads = Config::kThreads,
                  .shared_bytes = sizeof(Storage<Config>)};
  return launch_kernel<score_kernel<Config, kHeads>>(launch, grid, params);
}

// Pads the heads to a power of two.
template <class Config>
Status launch_config(const ScoreJob& job, const Launch& launch) {
  if (job.scoring.heads <= kMinHeads) return launch_padded<Config, kMinHeads>(job, launch);
  if (job.scoring.heads <= 32) return launch_padded<Config, 32>(job, launch);
  if (job.scoring.heads <= 64) return launch_padded<Config, 64>(job, launch);
  return launch_padded<Config, 128>(job, launch);
}

}  // namespace

// Both kernels take any batch and give the same bits. The wide one is faster when requests have many rows.
Status launch_scores(const ScoreJob& job, const Launch& launch) {
  const ScoringView& scoring = job.scoring;
  const int64_t columns = int64_t{scoring.rows} * scoring.heads;
  const bool narrow = columns <= int64_t{scoring.batch.requests} * NarrowConfig::kColumns;
  return narrow ? launch_config<NarrowConfig>(job, launch) : launch_config<WideConfig>(job, launch);
}

}  // namespace sparsemla::gpu::index_scores::sm90
