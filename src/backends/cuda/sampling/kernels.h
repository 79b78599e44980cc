// sample. GPU generations differ only in whether CTAs can form clusters.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/arch/arch.h"

namespace sparsemla::gpu::sampling {

Status run(const SampleProblem& problem, const Arch& arch, const Launch& launch);

template <const Arch& kArch>
inline constexpr Kernel<SampleProblem> kSample{
    .run = [](const SampleProblem& problem, const Launch& launch) { return run(problem, kArch, launch); }};

}  // namespace sparsemla::gpu::sampling
