// Launching the sampling kernel.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/kernel.cuh"

namespace sparsemla::gpu::sampling {

// What a back end chooses. The tokens do not depend on it.
struct Plan {
  int team_size = 1;
  int shared_bytes = 0;  // The most that a block may take. What the storage leaves of it is for the stash.
};

inline int tile_bytes(const SampleProblem& problem) { return kTileSize * size_of(problem.logits.dtype); }

// Enough for a row of any alignment.
inline int32_t row_tiles(const SampleProblem& problem) {
  const int64_t most_lead = sizeof(uint4) / size_of(problem.logits.dtype) - 1;
  return static_cast<int32_t>(ceil_div(problem.vocabulary + most_lead, kTileSize));
}

inline Split split_rows(const SampleProblem& problem, const Plan& plan) {
  const int32_t tiles = row_tiles(problem);
  int32_t shift = 0;
  while (ceil_div(tiles, 1 << shift) > kMaxSegments) ++shift;
  const int32_t segments_per_block = ceil_div(ceil_div(tiles, 1 << shift), plan.team_size);
  const int32_t room = max_of(plan.shared_bytes - static_cast<int>(sizeof(Storage)), 0) / tile_bytes(problem);
  return {shift, segments_per_block, min_of(segments_per_block << shift, room)};
}

template <class Target>
Status run(const SampleProblem& problem, const Launch& launch, const Plan& plan) {
  const Split split = split_rows(problem, plan);
  const Grid grid = {.blocks = dim3(problem.rows * plan.team_size),
                     .threads = kThreads,
                     .shared_bytes = static_cast<int>(sizeof(Storage)) + split.stashed_tiles * tile_bytes(problem),
                     .cluster_size = plan.team_size};
  switch (problem.logits.dtype) {
    case DType::kBFloat16: return launch_kernel<sample_kernel<Target, __nv_bfloat16>>(launch, grid, problem, split);
    case DType::kFloat16: return launch_kernel<sample_kernel<Target, __half>>(launch, grid, problem, split);
    default: return launch_kernel<sample_kernel<Target, float>>(launch, grid, problem, split);
  }
}

}  // namespace sparsemla::gpu::sampling
