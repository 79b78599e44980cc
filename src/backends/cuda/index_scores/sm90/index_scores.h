#pragma once

#include "backends/backend.h"

namespace sparsemla::gpu::sm90 {

Status index_scores(const IndexScoresProblem& problem, const Launch& launch);

}  // namespace sparsemla::gpu::sm90
