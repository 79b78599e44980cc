#include "backends/cuda/index_scores/sm90/index_scores.h"

#include "backends/cuda/index_scores/sm90/kernel.cuh"
#include "core/status_macros.h"

namespace sparsemla::gpu::sm90 {
namespace {

// Both kernels take any batch and give the same bits. The wide one is faster when requests have many rows.
Status run(const gpu::ScoreJob& job, const Launch& launch) {
  const ScoringView& scoring = job.scoring;
  const int64_t columns = int64_t{scoring.rows} * scoring.heads;
  const bool narrow = columns <= int64_t{scoring.batch.requests} * scores::Narrow::kColumns;
  SPARSEMLA_TRY(narrow ? scores::launch_scores<scores::Narrow>(job, launch)
                       : scores::launch_scores<scores::Wide>(job, launch));
  return gpu::hide_other_branches(job, launch);
}

}  // namespace

Status index_scores(const IndexScoresProblem& problem, const Launch& launch) {
  return run(gpu::ScoreJob::whole_matrix(problem), launch);
}

Status score_rows(const ScoringView& scoring, const gpu::ScoreTarget& target, const Launch& launch) {
  return run(gpu::ScoreJob::candidates_only(scoring, target), launch);
}

}  // namespace sparsemla::gpu::sm90
