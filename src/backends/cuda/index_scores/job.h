// One launch of a scoring kernel, for either public operation.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/score_rows.h"
#include "backends/problems/indexer.h"

namespace sparsemla::gpu::index_scores {

struct ScoreJob {
  ScoringView scoring;
  ScoreTarget target;
  uint32_t columns = 0;     // How many columns of a row of scores may be written.
  bool fills_rest = false;  // Whether the columns that are no candidates must be set to -inf too.

  static ScoreJob whole_matrix(const IndexScoresProblem& problem) {
    const ScoringView& scoring = problem.scoring;
    return {scoring, {{0, scoring.rows}, problem.out, {}}, static_cast<uint32_t>(scoring.cache.capacity()), true};
  }

  static ScoreJob candidates_only(const ScoringView& scoring, const ScoreTarget& target) {
    return {scoring, target, static_cast<uint32_t>(round_up(int64_t{scoring.cache.capacity()}, kScoreBlock)), false};
  }
};

// Runs after a score kernel, which ignores draft trees. It launches nothing if the job has no tree.
Status hide_other_branches(const ScoreJob& job, const Launch& launch);

namespace sm80 {
Status run(const IndexScoresProblem& problem, const Launch& launch);
Status score_rows(const ScoringView& scoring, const ScoreTarget& target, const Launch& launch);
}  // namespace sm80

namespace sm90 {
Status run(const IndexScoresProblem& problem, const Launch& launch);
Status score_rows(const ScoringView& scoring, const ScoreTarget& target, const Launch& launch);
}  // namespace sm90

}  // namespace sparsemla::gpu::index_scores
