// select, top_k and merge_top_k. GPU generations differ only in whether CTAs can form clusters.
#pragma once

#include <cstddef>

#include "backends/backend.h"
#include "backends/cuda/arch/arch.h"
#include "backends/cuda/index_scores/supports.h"

namespace sparsemla::gpu::top_k {

size_t workspace_size(const SelectProblem& problem, const Arch& arch, int device);
Status run(const SelectProblem& problem, const Arch& arch, const Launch& launch);

size_t workspace_size(const TopKProblem& problem, const Arch& arch, int device);
Status run(const TopKProblem& problem, const Arch& arch, const Launch& launch);

Status run(const MergeTopKProblem& problem, const Arch& arch, const Launch& launch);

template <const Arch& kArch>
inline constexpr Kernel<SelectProblem> kSelect{
    .supports = index_scores::supports,
    .workspace_size = [](const SelectProblem& problem, int device) { return workspace_size(problem, kArch, device); },
    .run = [](const SelectProblem& problem, const Launch& launch) { return run(problem, kArch, launch); }};

template <const Arch& kArch>
inline constexpr Kernel<TopKProblem> kTopK{
    .workspace_size = [](const TopKProblem& problem, int device) { return workspace_size(problem, kArch, device); },
    .run = [](const TopKProblem& problem, const Launch& launch) { return run(problem, kArch, launch); }};

template <const Arch& kArch>
inline constexpr Kernel<MergeTopKProblem> kMergeTopK{
    .run = [](const MergeTopKProblem& problem, const Launch& launch) { return run(problem, kArch, launch); }};

}  // namespace sparsemla::gpu::top_k
