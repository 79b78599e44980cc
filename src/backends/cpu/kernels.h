// The kernels that are vectorised as well as threaded.
#pragma once

#include "backends/backend.h"

namespace sparsemla::cpu {

Kernel<IndexScoresProblem> index_scores_kernel();
Kernel<SelectProblem> select_kernel();
Kernel<TopKProblem> top_k_kernel();
Kernel<GroupedAttentionProblem> attention_kernel();
Kernel<SampleProblem> sample_kernel();

}  // namespace sparsemla::cpu
