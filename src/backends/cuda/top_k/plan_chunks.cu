#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/top_k/chunks.h"

namespace sparsemla::gpu::top_k {
namespace {

constexpr int kPlanThreads = 256;

struct PlannedTargets {
  ScoreTarget* data;  // The scores follow them.
};

// The largest `value(request)` of the batch, or 0.
template <class Value>
__device__ int32_t largest_of_requests(const BatchView& batch, const Value& value) {
  __shared__ uint32_t of_warps[kPlanThreads / kWarpSize];
  int32_t own = 0;
  for (int32_t index = threadIdx.x; index < batch.requests; index += kPlanThreads)
    own = max(own, value(batch.request(index)));
  __syncthreads();
  const uint32_t of_warp = warp_max<uint32_t>(own);
  if (lane_index() == 0) of_warps[warp_index()] = of_warp;
  __syncthreads();
  return static_cast<int32_t>(warp_max(of_warps[lane_index() % (kPlanThreads / kWarpSize)]));
}

__global__ void __launch_bounds__(kPlanThreads)
    plan_chunks_kernel(const __grid_constant__ ScoringView scoring, ScoreSpace space, ChunkSeries series,
                       PlannedTargets planned) {
  ScoreTarget* targets = planned.data;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  int32_t launch = 0;
  for (Range rest = series.rows; !rest.empty(); ++launch) {
    const auto [rows, columns] = space.first_chunk(scoring, rest, series.most_rows(launch), [&](const auto& value) {
      return largest_of_requests(scoring.batch, value);
    });
    if (threadIdx.x == 0)
      targets[launch] = space.target(reinterpret_cast<float*>(targets + kMostPlannedChunks), rows, columns);
    rest.begin = rows.end;
  }
  for (launch += threadIdx.x; launch < series.launches(); launch += kPlanThreads) targets[launch] = {};
}

}  // namespace

Status plan_chunks(const ScoringView& scoring, const ScoreSpace& space, const ChunkSeries& series,
                   const Launch& launch) {
  return launch_kernel<plan_chunks_kernel>(launch, {.blocks = 1, .threads = kPlanThreads}, scoring, space, series,
                                           PlannedTargets{reinterpret_cast<ScoreTarget*>(launch.workspace)});
}

}  // namespace sparsemla::gpu::top_k
