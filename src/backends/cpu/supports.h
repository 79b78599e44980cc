// What the vectorised kernels can take. A refusal names the reason.
#pragma once

#include "backends/backend.h"

namespace sparsemla::cpu {

Status supports(const GatherProblem& problem);
Status supports(const IndexScoresProblem& problem);
Status supports(const SelectProblem& problem);
Status supports(const GroupedAttentionProblem& problem);

}  // namespace sparsemla::cpu
