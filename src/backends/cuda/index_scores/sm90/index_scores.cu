// Index scores on Hopper. docs/kernels/index_scores.md explains the design.
#include <cstdint>

#include "backends/cuda/index_scores/job.h"
#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/index_scores/sm90/consumer.cuh"
#include "backends/cuda/index_scores/sm90/params.cuh"
#include "backends/cuda/index_scores/sm90/producer.cuh"
#include "backends/cuda/index_scores/sm90/scheduler.cuh"
#include "backends/cuda/index_scores/swizzle.h"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/runtime/launch.cuh"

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
  const auto for_each_item = [&](const auto& visit, const auto& retarget) {
    await_plan();
    const ScoreItem first = shared.plan.first_item;
    if (first.tiles.empty()) speculation.end_without_item();
    PipelineState at;
    shared.items.for_each(at, first, visit, retarget);
  };

  // The shuffle tells the compiler that the value is the same in all lanes.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (warp < Config::kConsumerWarps) {
    make_plan(params, schedule, shared);
    __syncwarp();
    ptx::setmaxnreg_inc<Config::kConsumerRegisters>();
    Consumer<Config, kHeads> consumer(params, shared, warp / kWarpgroupWarps);
    for_each_item([&](const ScoreItem& item) { consumer.score(item, speculation); },
                  [&](const ScoreTarget& target) { consumer.retarget(target); });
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
      for_each_item([&](const ScoreItem& item) { producer.load(item, speculation); }, [](const ScoreTarget&) {});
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

template <class Config>
Status launch_config(const ScoreJob& job, const Launch& launch) {
  const Grid grid{.blocks = dim3(device_info(launch.device).sm_count),
                  .threads = Config::kThreads,
                  .shared_bytes = sizeof(Storage<Config>)};
  return with_padded_heads(job.scoring.heads, [&](auto heads) {
    constexpr int kHeads = decltype(heads)::value;
    const Params params = params_for<Config, kHeads>(job, costs_for(job.scoring, kHeads));
    return launch_kernel<score_kernel<Config, kHeads>>(launch, grid, params);
  });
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
