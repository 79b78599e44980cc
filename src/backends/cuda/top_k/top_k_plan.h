#pragma once

#include <cstdint>

#include "backends/cuda/top_k/plan.h"

namespace sparsemla::gpu::selection {

// The kernel for a small k keeps a key for each span of columns in shared memory.
inline constexpr int kMaxSmallK = 100;
inline constexpr int kSpanColumns = 64;
inline constexpr int kMaxSpans = 16384;
inline constexpr int kMaxColumnsWithoutSpans = 6144;

struct TopKPlan {
  Plan selection;
  int32_t chunk_rows = 0;     // The rows of one launch.
  int64_t maxima_stride = 0;  // The workspace holds a chunk's group maxima, in the input's type.
  int sort_team_size = 0;     // 0 for no sort.
  bool small_k = false;       // Then only the team's size counts.
};

TopKPlan plan_top_k(const TopKProblem& problem, const Arch& arch, int device);

// Each in a file of its own, to keep builds quick.
Status run_top_k_floats(const TopKProblem& problem, const TopKPlan& plan, const Launch& launch);
Status run_top_k_integers(const TopKProblem& problem, const TopKPlan& plan, const Launch& launch);

}  // namespace sparsemla::gpu::selection
