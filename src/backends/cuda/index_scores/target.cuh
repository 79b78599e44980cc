// How the kernels of a chunk find its target.
#pragma once

#include "backends/cuda/index_scores/score_rows.h"
#include "backends/cuda/ptx/pdl.cuh"

namespace sparsemla::gpu {

// The first score kernel waits for the plan before it lets the next kernel start. So all later ones may read it before
// their own PDL wait.
__device__ __forceinline__ ScoreTarget load_target(const ScoreChunk& chunk) {
  if (chunk.planned == nullptr) return chunk.target;
  if (chunk.follows_plan) ptx::pdl_wait();
  const auto* from = reinterpret_cast<const uint4*>(chunk.planned);
  const uint4 pieces[] = {__ldcg(from), __ldcg(from + 1), __ldcg(from + 2)};
  return bits_as<ScoreTarget>(pieces);
}

// For a CTA without work. One thread's wait is enough to make the launch end after the one before.
__device__ __forceinline__ void leave_early() {
  ptx::pdl_launch_dependents();
  if (blockIdx.x == 0 && threadIdx.x == 0) ptx::pdl_wait();
}

}  // namespace sparsemla::gpu
