// The index_scores operation on any GPU.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/arch/arch.h"
#include "backends/cuda/index_scores/supports.h"

namespace sparsemla::gpu::index_scores {

Status run(const IndexScoresProblem& problem, LaunchScores launch_scores, const Launch& launch);

template <const Arch& kArch>
inline constexpr Kernel<IndexScoresProblem> kKernel{
    .supports = supports,
    .run = [](const IndexScoresProblem& problem,
              const Launch& launch) { return run(problem, kArch.launch_scores, launch); },
};

}  // namespace sparsemla::gpu::index_scores
