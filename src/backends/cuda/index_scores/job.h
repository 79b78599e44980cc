// One launch of a scoring kernel, for either public operation.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/score_rows.h"
#include "backends/problems/indexer.h"

namespace sparsemla::gpu {

struct ScoreJob {
  ScoringView scoring;
  ScoreTarget target;
  uint32_t columns = 0;     // Those of a row of scores that may be written.
  bool fills_rest = false;  // Whether all of them are.

  static ScoreJob whole_matrix(const IndexScoresProblem& problem) {
    const ScoringView& scoring = problem.scoring;
    return {scoring, {{0, scoring.rows}, problem.out, {}}, static_cast<uint32_t>(scoring.cache.capacity()), true};
  }

  static ScoreJob candidates_only(const ScoringView& scoring, const ScoreTarget& target) {
    return {scoring, target, static_cast<uint32_t>(round_up(int64_t{scoring.cache.capacity()}, kScoreBlock)), false};
  }
};

// Follows a scoring kernel, which knows nothing of trees. Without one it launches nothing.
Status hide_other_branches(const ScoreJob& job, const Launch& launch);

}  // namespace sparsemla::gpu
