#pragma once

#include <cstdint>

#include "backends/cuda/common/selection/plan.h"

namespace sparsemla::gpu::selection {

struct TopKPlan {
  Plan selection;
  int32_t chunk_rows = 0;     // The rows of one launch.
  int64_t maxima_stride = 0;  // The workspace holds a chunk's group maxima, in the input's type.
};

TopKPlan plan_top_k(const TopKProblem& problem, Target target, int device);

// Each in a file of its own, to keep builds quick.
Status run_top_k_floats(const TopKProblem& problem, const TopKPlan& plan, const Launch& launch);
Status run_top_k_integers(const TopKProblem& problem, const TopKPlan& plan, const Launch& launch);

}  // namespace sparsemla::gpu::selection
