#pragma once

#include "backends/backend.h"

namespace sparsemla::gpu::sm90 {

Status sample(const SampleProblem& problem, const Launch& launch);

}  // namespace sparsemla::gpu::sm90
