// Turns index_scores and the scoring step of select into a ScoreJob, on any GPU.
#include "backends/cuda/index_scores/dispatch.h"

#include <cstdint>

#include "backends/cuda/index_scores/job.h"
#include "backends/cuda/index_scores/score_rows.h"
#include "core/status_macros.h"

namespace sparsemla::gpu {
namespace index_scores {
namespace {

Status run_job(const ScoreJob& job, LaunchScores launch_scores, const Launch& launch) {
  SPARSEMLA_TRY(launch_scores(job, launch));
  return hide_other_branches(job, launch);
}

}  // namespace

Status run(const IndexScoresProblem& problem, LaunchScores launch_scores, const Launch& launch) {
  const ScoringView& scoring = problem.scoring;
  const ScoreTarget target{{0, scoring.rows}, problem.out, {}, static_cast<uint32_t>(scoring.cache.capacity())};
  return run_job({.scoring = scoring, .chunk = {target}, .fills_rest = true}, launch_scores, launch);
}

}  // namespace index_scores

Status ScoreRows::operator()(const ScoringView& scoring, const ScoreChunk& chunk, const Launch& launch) const {
  return index_scores::run_job({.scoring = scoring, .chunk = chunk}, launch_scores, launch);
}

}  // namespace sparsemla::gpu
