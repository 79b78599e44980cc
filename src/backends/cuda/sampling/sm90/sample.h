#pragma once

#include "backends/backend.h"

namespace sparsemla::sm90 {

Status sample(const SampleProblem& problem, const Launch& launch);

}  // namespace sparsemla::sm90
