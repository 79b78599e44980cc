#pragma once

#include "backends/backend.h"

namespace sparsemla::gpu::sm80 {

Status index_scores(const IndexScoresProblem& problem, const Launch& launch);

}  // namespace sparsemla::gpu::sm80
