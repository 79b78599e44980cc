// Index scores on Hopper. docs/kernels/index_scores.md explains the design.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/sm90/index_scores/key_map.h"
#include "backends/cuda/sm90/index_scores/loader.cuh"
#include "backends/cuda/sm90/index_scores/planner.cuh"
#include "backends/cuda/sm90/index_scores/scorer.cuh"

namespace sparsemla::sm90::scores {

// The widest product that a kernel uses. The narrow kernel leaves a quarter of the registers to the next kernel.
inline constexpr int kNarrow = 128;
inline constexpr int kWide = 256;

template <int kHeads, int kColumns>
__global__ void __maxnreg__(kColumns == kWide ? 168 : 128) score_kernel(const __grid_constant__ Params params) {
  auto& shared = gpu::shared_storage<Storage<kColumns>>();
  if (threadIdx.x == 0) shared.items.init();
  if (threadIdx.x == kScorerThreads) {
    if (params.mapped) prefetch_tensor_map(params.key_map);
    shared.ring.barriers.init(1, kScorerWarps);
    fence_async_proxy();
  }
  begin_plan(params, shared.batch, shared.share);

  // The shuffle tells the compiler that the value is the same in all lanes.
  const int warp = __shfl_sync(gpu::kAllLanes, gpu::warp_index(), 0);
  if (warp < kScorerWarps) {
    grow_registers<kColumns == kWide ? 224 : kScorers == 2 ? 160 : 152>();
    Scorer<kHeads, kColumns> scorer(params, shared, warp / kWarpgroupWarps);
    shared.items.for_each([&](const gpu::ScoreItem& item) { scorer.score(item); });
    if (threadIdx.x == 0) TRACE(9);
  } else {
    shrink_registers<56>();
    if (warp < kScorerWarps + kLoaderWarps) {
      Loader loader(params, shared.ring, warp - kScorerWarps);
      shared.items.for_each([&](const gpu::ScoreItem& item) { loader.load(item); });
    } else {
      post_items(params, shared.share, shared.items);
    }
    if (params.job.fills_rest) gpu::fill_rest(params.job, warp - kScorerWarps, kWarpgroupWarps);
  }
}

template <int kHeads, int kColumns>
Status launch_padded(const gpu::ScoreJob& job, const Launch& launch) {
  constexpr int kLoadCost = 200;  // Loading a tile takes about as long as multiplying it by this many columns.
  Params params{
      .key_map = {}, .job = job, .schedule = {job.target.rows, kScorers * kColumns / kHeads, kHeads, kLoadCost}};
#ifndef X_NOMAP
  params.mapped = map_key_tiles(job.scoring.cache, params.key_map);
#endif
  const gpu::Grid grid{.blocks = dim3(gpu::device_info(launch.device).multiprocessors),
                       .threads = kThreads,
                       .shared_bytes = sizeof(Storage<kColumns>)};
  return gpu::launch_kernel<score_kernel<kHeads, kColumns>>(launch, grid, params);
}

template <int kColumns>
Status launch_scores(const gpu::ScoreJob& job, const Launch& launch) {
  if (job.scoring.heads <= 16) return launch_padded<16, kColumns>(job, launch);
  if (job.scoring.heads <= 32) return launch_padded<32, kColumns>(job, launch);
  if (job.scoring.heads <= 64) return launch_padded<64, kColumns>(job, launch);
  return launch_padded<128, kColumns>(job, launch);
}

}  // namespace sparsemla::sm90::scores
