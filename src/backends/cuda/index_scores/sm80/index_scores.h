#pragma once

#include "backends/backend.h"

namespace sparsemla::sm80 {

Status index_scores(const IndexScoresProblem& problem, const Launch& launch);

}  // namespace sparsemla::sm80
