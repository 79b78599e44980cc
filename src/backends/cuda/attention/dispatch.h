// Attention on any GPU. dispatch.cc alone chooses among a generation's kernels.
#pragma once

#include "backends/cuda/arch/arch.h"
#include "backends/cuda/attention/low_latency/plan.h"
#include "backends/cuda/attention/variant.h"

namespace sparsemla::gpu::attention {

struct Kernels {
  FindVariants variants = nullptr;
  Status (*launch_short)(const Launch&, const Params&, const sm90::low_latency::Plan&) = nullptr;  // Optional.
};

size_t workspace_size(const AttentionProblem& problem, const Kernels& kernels, int device);
Status run(const AttentionProblem& problem, const Kernels& kernels, const Launch& launch);

template <const Arch& kArch>
inline constexpr Kernel<AttentionProblem> kKernel{
    .workspace_size = [](const AttentionProblem& problem,
                         int device) { return workspace_size(problem, kArch.attention, device); },
    .run = [](const AttentionProblem& problem, const Launch& launch) { return run(problem, kArch.attention, launch); },
};

Status merge_attention(const MergeAttentionProblem& problem, const Launch& launch);
Status trace_tree(const TraceTreeProblem& problem, const Launch& launch);

}  // namespace sparsemla::gpu::attention
