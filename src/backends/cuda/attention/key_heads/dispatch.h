// Attention over a cache with several key heads, on any GPU.
#pragma once

#include "backends/backend.h"

namespace sparsemla::gpu::attention::key_heads {

Status supports(const GroupedAttentionProblem& problem);
size_t workspace_size(const GroupedAttentionProblem& problem, int device);
Status run(const GroupedAttentionProblem& problem, const Launch& launch);

}  // namespace sparsemla::gpu::attention::key_heads
