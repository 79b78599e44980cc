// Attention on any GPU, given that generation's kernels.
#pragma once

#include "backends/cuda/attention/variant.h"

namespace sparsemla::gpu::attention {

size_t workspace_size(const AttentionProblem& problem, int device, FindVariants find_variants);
Status run(const AttentionProblem& problem, const Launch& launch, FindVariants find_variants);

template <FindVariants kFindVariants>
inline constexpr Kernel<AttentionProblem> kKernel{
    .workspace_size = [](const AttentionProblem& problem,
                         int device) { return workspace_size(problem, device, kFindVariants); },
    .run = [](const AttentionProblem& problem, const Launch& launch) { return run(problem, launch, kFindVariants); },
};

}  // namespace sparsemla::gpu::attention
